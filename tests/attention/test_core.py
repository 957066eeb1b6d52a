import random
from functools import partial, reduce

import pytest
import torch

from tests.attention import formulas
from tests.models import close
from tests.targets import HEAD_SIZES, cases
from tp_attention.attention.core import attend as core
from tp_attention.attention.core.masks import Mask
from tp_attention.attention.core.parts import ScoreSettings, merge


def draws(count, size=8):
    """Yield random calls: q, k, v, the mask, the score settings, and the mask as one tensor."""
    draw = random.Random(0)
    for _ in range(count):
        queries = draw.choice([1, 3, 9])
        past = draw.choice([0, 0, 4, 11])
        keys = past + queries
        q = torch.randn(2, 6, queries, size).double()
        k = torch.randn(2, 2, keys, size).double()
        v = torch.randn(2, 2, keys, size).double()
        v = v[..., : draw.choice([size, size, size // 2])]

        offset = draw.choice([None, past, past, past - 2])
        window = None
        seen = torch.ones(queries, keys, dtype=torch.bool)
        if offset is not None:
            window = draw.choice([None, 1, 5])
            distance = torch.arange(queries)[:, None] + offset - torch.arange(keys)
            seen = (distance >= 0) & (distance < (window or 99))

        shape = draw.choice([None, None, (2, 1, 1), (1, 1, queries), (2, 6, queries), (1, 6, 1)])
        given = None
        whole = seen
        if shape is not None:
            given = torch.rand(*shape, keys) > 0.4
            whole = seen & given
            if draw.random() < 0.4:
                given = torch.randn(given.shape).double().masked_fill(~given, -torch.inf)
                whole = given + seen.double().log()

        scoring = ScoreSettings(size**-0.5, softcap=draw.choice([None, None, 1.5]))
        yield q, k, v, Mask(offset, window, given), scoring, whole


@pytest.fixture(params=[2, 512])
def block_size(request, monkeypatch):
    monkeypatch.setattr(core, "BLOCK", request.param)


at_both_block_sizes = pytest.mark.usefixtures("block_size")


def results(function, tensors, target):
    tensors = {name: target.put(x) for name, x in zip("qkv", tensors, strict=True)}
    with target.kernels():
        return formulas.with_gradients(lambda leaves: function(*leaves.values()), tensors)


def expected(tensors, whole, scoring):
    def formula(leaves):
        return formulas.attention(*leaves.values(), whole, scoring.scale, scoring.softcap)

    return partial(formulas.with_gradients, formula, dict(zip("qkv", tensors, strict=True)))


@at_both_block_sizes
@cases("count size", [(150, 8)], gpu=[(10, size) for size in HEAD_SIZES])
def test_any_mask_matches_the_formula_with_gradients(target, count, size):
    for *tensors, mask, scoring, whole in draws(count, size):
        mask = mask._replace(given=target.put(mask.given))
        ours = partial(core.attend, mask=mask, scoring=scoring)
        target.check(results(ours, tensors, target), expected(tensors, whole, scoring))


def in_parts(q, k, v, mask, scoring, split_at):
    """Attend to the keys before `split_at`, to none, and to the rest, and merge the three."""
    parts = []
    for keys in (slice(0, split_at), slice(split_at, split_at), slice(split_at, None)):
        offset = None if mask.offset is None else mask.offset - keys.start
        given = None if mask.given is None else mask.given[..., keys]
        own = Mask(offset, mask.window, given)
        parts.append(core.attend(q, k[:, :, keys], v[:, :, keys], own, scoring, return_lse=True))
    return reduce(merge, parts).out


@at_both_block_sizes
@cases("count size", [(150, 8)], gpu=[(40, 64)])
def test_parts_merge_to_the_whole_with_gradients_even_where_one_is_empty_or_hidden(
    target, count, size
):
    for index, (*tensors, mask, scoring, whole) in enumerate(draws(count, size)):
        mask = mask._replace(given=target.put(mask.given))
        keys = tensors[1].shape[2]
        ours = partial(in_parts, mask=mask, scoring=scoring, split_at=index % (keys + 1))
        target.check(results(ours, tensors, target), expected(tensors, whole, scoring))


@at_both_block_sizes
@pytest.mark.parametrize("softcap", [None, 1.5])
def test_the_log_sum_exp_has_its_own_gradient_also_across_documents(softcap):
    q, k, v = (torch.randn(2, heads, 9, 8).double().requires_grad_() for heads in (6, 2, 2))
    mask = Mask(0, documents=[[4, 5]])
    lse = core.attend(q, k, v, mask, ScoreSettings(0.3, softcap), return_lse=True).lse

    scores = q @ k.repeat_interleave(3, 1).mT * 0.3
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    in_second = torch.arange(9) >= 4
    seen = formulas.causal(9) & (in_second[:, None] == in_second)
    formula = scores.where(seen, -torch.inf).logsumexp(3)
    close(lse, formula)

    found = torch.autograd.grad(lse.sin().sum(), (q, k))
    wanted = torch.autograd.grad(formula.sin().sum(), (q, k))
    for ours, theirs in zip(found, wanted, strict=True):
        close(ours, theirs)


@at_both_block_sizes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["flash", "efficient"])
def test_the_cuda_ops_accept_our_layouts_forward_and_backward_on_the_meta_device(dtype):
    for *tensors, mask, scoring, _ in draws(25, 12):
        q, k, v = (x.to("meta", dtype).requires_grad_() for x in tensors)
        if mask.given is not None:
            mask = mask._replace(given=mask.given.to("meta"))
        out = in_parts(q, k, v, mask, scoring._replace(softcap=None), split_at=1)
        assert out.shape == (*q.shape[:3], v.shape[3])
        gradients = torch.autograd.grad(out.sum(), (q, k, v))
        assert [x.shape for x in gradients] == [q.shape, k.shape, v.shape]


@pytest.mark.parametrize(
    "scoring",
    [ScoreSettings(1), ScoreSettings(1, softcap=2), ScoreSettings(1, dropout=0.5)],
    ids=str,
)
def test_backward_keeps_nothing_quadratic(scoring, monkeypatch):
    monkeypatch.setattr(core, "BLOCK", 16)
    q = torch.randn(1, 2, 256, 4, requires_grad=True)
    saved = {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        core.attend(q, q, q, Mask(0, 100, torch.ones(1, 1, 1, 256, dtype=torch.bool)), scoring)
    assert 0 < sum(saved.values()) < 256 * 256
