import pytest
import torch
import torch.nn.functional as F

from tests.attention import formulas
from tests.models import close
from tp_attention import fused
from tp_attention.parallel import matmul


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("uses_numpy", [False, True])
@pytest.mark.parametrize("rows", [(), (1, 1), (2, 3), (2, 0)])
@torch.no_grad()
def test_the_ways_around_mkl_give_the_same_product(rows, uses_numpy, monkeypatch):
    monkeypatch.setattr(matmul, "AVOIDS_MKL", True)
    monkeypatch.setattr(matmul, "USES_NUMPY", uses_numpy)
    layer, x = torch.nn.Linear(200, 201), torch.randn(*rows, 400)[..., ::2]
    for bias in (None, layer.bias):
        close(matmul.linear(x, layer.weight, bias), F.linear(x, layer.weight, bias))
    with torch.autocast("cpu", torch.bfloat16):
        assert matmul.linear(x, layer.weight, None).dtype == torch.bfloat16


@pytest.mark.parametrize("heads", [2, 6, 16])
@pytest.mark.parametrize("keys", [1024, 1100])
@torch.no_grad()
def test_decoding_by_blocks_matches_the_formula(heads, keys, monkeypatch):
    monkeypatch.setattr(fused, "_USES_BLOCKS", True)
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    q, (k, v) = torch.randn(3, heads, 1, 8), torch.randn(2, 3, 2, 2000, 8)[:, :, :, :keys]
    close(fused.sdpa(q, k, v, None, False, 0.3, 0.0), formulas.attention(q, k, v, None, 0.3))
