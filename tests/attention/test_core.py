import random

import pytest
import torch
import torch.nn.functional as F

from tests.attention import formulas
from tests.models import close
from tp_attention import core
from tp_attention.core import Scoring
from tp_attention.fused import arrange
from tp_attention.sight import Sight


def cases(count):
    draw = random.Random(0)
    for _ in range(count):
        queries, past = draw.choice([1, 3, 9]), draw.choice([0, 0, 4, 11])
        q, k, v = (
            torch.randn(2, h, n, 8).double() for h, n in ((6, queries), (2, past + queries), (2, past + queries))
        )
        offset = draw.choice([None, past, past, past - 2])
        window = draw.choice([None, 1, 5]) if offset is not None else None
        shape = draw.choice([None, None, (2, 1, 1), (1, 1, queries), (2, 6, queries), (1, 6, 1)])
        mask = shape and torch.rand(*shape, past + queries) > 0.4
        distance = torch.arange(queries)[:, None] + (offset or 0) - torch.arange(past + queries)
        seen = torch.ones_like(distance).bool() if offset is None else (distance >= 0) & (distance < (window or 99))
        if mask is not None and draw.random() < 0.4:
            mask = torch.randn(mask.shape).double().masked_fill(~mask, -torch.inf)
            whole = mask.masked_fill(~seen, -torch.inf) if mask.shape[2] == queries else mask + seen.double().log()
        else:
            whole = seen if mask is None else seen & mask
        yield q, k, v, Sight(offset, window, mask), Scoring(0.3, draw.choice([None, None, 1.5])), whole


@pytest.fixture(params=[2, 512], autouse=True)
def block_size(request, monkeypatch):
    monkeypatch.setattr(core, "BLOCK", request.param)
    monkeypatch.setattr(core, "FUSED_BLOCK", 2 * request.param)


def test_any_sight_matches_the_formula_with_gradients():
    for *tensors, sight, scoring, whole in cases(150):
        tensors = [x.requires_grad_() for x in tensors]
        out = core.attend(*tensors, sight, scoring)
        expected = formulas.attention(*tensors, whole, scoring.scale, scoring.softcap)
        close(out, expected)
        for pair in zip(*(torch.autograd.grad(y.sin().sum(), tensors) for y in (out, expected)), strict=True):
            close(*pair)


def test_parts_merge_to_the_whole_even_where_one_is_empty_or_hidden():
    for q, k, v, sight, scoring, whole in cases(150):
        part = core.attend_part(q, lambda keys, k=k, v=v: (k[:, :, keys], v[:, :, keys]), k.shape[2], sight, scoring)
        empty = core.attend_part(q, lambda keys, k=k: (k[:, :, keys],) * 2, 0, Sight(), scoring)
        close(core.merge(empty, part).out, formulas.attention(q, k, v, whole, scoring.scale, scoring.softcap))


def test_the_layout_for_cuda_kernels_has_equal_head_counts_and_the_same_result():
    for q, k, v, sight, _, _ in cases(40):
        arranged = arrange(q, k, v, sight.mask, equal_heads=True)
        assert arranged[0].shape[1] == arranged[1].shape[1] and arranged[1].data_ptr() == k.data_ptr()
        out = F.scaled_dot_product_attention(*arranged, scale=0.3).reshape(q.shape)
        close(out, formulas.attention(q, k, v, sight.mask, 0.3))


@pytest.mark.parametrize("scoring", [Scoring(1), Scoring(1, softcap=2), Scoring(1, dropout=0.5)], ids=str)
def test_backward_keeps_nothing_quadratic(scoring, monkeypatch):
    monkeypatch.setattr(core, "BLOCK", 16)
    q, saved = torch.randn(1, 2, 256, 4, requires_grad=True), {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        core.attend(q, q, q, Sight(0, 100, torch.ones(1, 1, 1, 256, dtype=torch.bool)), scoring)
    assert 0 < sum(saved.values()) < 256 * 256
