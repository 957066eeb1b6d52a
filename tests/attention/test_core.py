import random
from functools import partial

import pytest
import torch

from tests.attention import formulas
from tests.models import close
from tests.targets import HEAD_SIZES, cases
from tp_attention.attention.core import attend as core
from tp_attention.attention.core.masks import Mask
from tp_attention.attention.core.parts import ScoreSettings


def draws(count, size=8):
    draw = random.Random(0)
    for _ in range(count):
        queries, past = draw.choice([1, 3, 9]), draw.choice([0, 0, 4, 11])
        q, k, v = (
            torch.randn(2, h, n, size).double()
            for h, n in ((6, queries), (2, past + queries), (2, past + queries))
        )
        v = v[..., : draw.choice([size, size, size // 2])]
        offset = draw.choice([None, past, past, past - 2])
        window = draw.choice([None, 1, 5]) if offset is not None else None
        shape = draw.choice([None, None, (2, 1, 1), (1, 1, queries), (2, 6, queries), (1, 6, 1)])
        mask = shape and torch.rand(*shape, past + queries) > 0.4
        distance = torch.arange(queries)[:, None] + (offset or 0) - torch.arange(past + queries)
        seen = (
            torch.ones_like(distance).bool()
            if offset is None
            else (distance >= 0) & (distance < (window or 99))
        )
        if mask is not None and draw.random() < 0.4:
            mask = torch.randn(mask.shape).double().masked_fill(~mask, -torch.inf)
            whole = (
                mask.masked_fill(~seen, -torch.inf)
                if mask.shape[2] == queries
                else mask + seen.double().log()
            )
        else:
            whole = seen if mask is None else seen & mask
        yield (
            q,
            k,
            v,
            Mask(offset, window, mask),
            ScoreSettings(size**-0.5, draw.choice([None, None, 1.5])),
            whole,
        )


@pytest.fixture(params=[2, 512], autouse=True)
def block_size(request, monkeypatch):
    monkeypatch.setattr(core, "BLOCK", request.param)


def results(function, tensors, target):
    tensors = {name: target.put(x) for name, x in zip("qkv", tensors, strict=True)}
    with target.kernels():
        return formulas.with_gradients(lambda leaves: function(*leaves.values()), tensors)


def expected(function, tensors):
    return partial(
        formulas.with_gradients,
        lambda leaves: function(*leaves.values()),
        dict(zip("qkv", tensors, strict=True)),
    )


@cases("count size", [(150, 8)], gpu=[(10, size) for size in HEAD_SIZES])
def test_any_mask_matches_the_formula_with_gradients(target, count, size):
    for *tensors, mask, scoring, whole in draws(count, size):
        ours = partial(
            core.attend, mask=mask._replace(given=target.put(mask.given)), scoring=scoring
        )
        formula = partial(
            formulas.attention, mask=whole, scale=scoring.scale, softcap=scoring.softcap
        )
        target.check(results(ours, tensors, target), expected(formula, tensors))


def in_parts(q, k, v, mask, scoring, cut):
    parts = []
    for keys in (slice(0, cut), slice(cut, cut), slice(cut, None)):
        offset, given = mask.offset, None if mask.given is None else mask.given[..., keys]
        own = Mask(None if offset is None else offset - keys.start, mask.window, given)
        parts.append(core.attend(q, k[:, :, keys], v[:, :, keys], own, scoring, return_lse=True))
    return core.merge(core.merge(*parts[:2]), parts[2]).out


@cases("count size", [(150, 8)], gpu=[(40, 64)])
def test_parts_merge_to_the_whole_with_gradients_even_where_one_is_empty_or_hidden(
    target, count, size
):
    for index, (*tensors, mask, scoring, whole) in enumerate(draws(count, size)):
        mask = mask._replace(given=target.put(mask.given))
        ours = partial(in_parts, mask=mask, scoring=scoring, cut=index % (tensors[1].shape[2] + 1))
        formula = partial(
            formulas.attention, mask=whole, scale=scoring.scale, softcap=scoring.softcap
        )
        target.check(results(ours, tensors, target), expected(formula, tensors))


@pytest.mark.parametrize("softcap", [None, 1.5])
def test_the_log_sum_exp_has_its_own_gradient_also_across_documents(softcap):
    q, k, v = (torch.randn(2, heads, 9, 8).double().requires_grad_() for heads in (6, 2, 2))
    lse = core.attend(
        q, k, v, Mask(0, documents=[[4, 5]]), ScoreSettings(0.3, softcap), return_lse=True
    ).lse
    scores, second = q @ k.repeat_interleave(3, 1).mT * 0.3, torch.arange(9) >= 4
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    formula = scores.where(formulas.causal(9) & (second[:, None] == second), -torch.inf).logsumexp(
        3
    )
    close(lse, formula)
    for pair in zip(
        *(torch.autograd.grad(x.sin().sum(), (q, k)) for x in (lse, formula)), strict=True
    ):
        close(*pair)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["flash", "efficient"])
def test_the_cuda_ops_accept_our_layouts_forward_and_backward_on_the_meta_device(dtype):
    for *tensors, mask, scoring, _ in draws(25, 12):
        q, k, v = (x.to("meta", dtype).requires_grad_() for x in tensors)
        mask = mask._replace(given=None if mask.given is None else mask.given.to("meta"))
        out = in_parts(q, k, v, mask, scoring._replace(softcap=None), 1)
        assert out.shape == (*q.shape[:3], v.shape[3])
        assert [x.shape for x in torch.autograd.grad(out.sum(), (q, k, v))] == [
            q.shape,
            k.shape,
            v.shape,
        ]


@pytest.mark.parametrize(
    "scoring",
    [ScoreSettings(1), ScoreSettings(1, softcap=2), ScoreSettings(1, dropout=0.5)],
    ids=str,
)
def test_backward_keeps_nothing_quadratic(scoring, monkeypatch):
    monkeypatch.setattr(core, "BLOCK", 16)
    q, saved = torch.randn(1, 2, 256, 4, requires_grad=True), {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        core.attend(q, q, q, Mask(0, 100, torch.ones(1, 1, 1, 256, dtype=torch.bool)), scoring)
    assert 0 < sum(saved.values()) < 256 * 256
