"""Where a GPU would fail or stall, the `meta` device raises.

That is on a tensor from another device, and on a read to the host.
"""

import pytest
import torch

import tp_attention as tpa
from tests.attention.test_multi_head import ENCODINGS, build
from tests.models import FAMILIES, left_padded, tiny_model, tokens
from tp_attention.attention.core import attend as core


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(core, "BLOCK", 4)


def on_meta(family, split=False):
    """One of three ranks, which shares its KV head."""
    return tpa.parallelize(tiny_model(family), tpa.Mesh(3), split).to("meta", torch.bfloat16)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_training_step_stays_on_the_device(family):
    ids, model = tokens(2, 9).to("meta"), on_meta(family, len(family) % 2 == 0).train()
    # Padding and documents are found on the host, from tensors that may be there.
    for more in (
        {},
        {"attention_mask": left_padded()["attention_mask"]},
        {"position_ids": torch.arange(9)[None] % 6},
    ):
        model(ids, labels=ids, **more).loss.backward()
    assert tpa.clip_grad_norm_(model, 1.0).is_meta and all(
        p.grad.is_meta for p in model.parameters()
    )


@pytest.mark.parametrize("stored", [None, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_prefill_and_a_decode_step_stay_on_the_device(family, stored):
    model, mask = on_meta(family), left_padded(12)["attention_mask"]
    cache = tpa.ShardedCache(model, 12, 2, stored)
    cache.chunk_size = 4
    for new, end in ((11, 11), (1, 12)):
        out = model(
            tokens(2, new).to("meta"), mask[:, :end], past_key_values=cache, logits_to_keep=1
        )
    assert out.logits.is_meta and out.logits.shape == (2, 1, 101) and cache.get_seq_length() == 12


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_stays_on_the_device(name):
    attention = build(tpa.Mesh(2), name, 6)[0].to("meta", torch.float32)
    x = torch.empty(2, 9, 24, device="meta", requires_grad=True)
    attention(x, x, x, torch.ones(9, 9).tril(), {}).sum().backward()
    assert x.grad.is_meta


def test_it_would_notice_either_fault():
    model, ids = on_meta("llama"), tokens(1, 4).to("meta")
    for fault in (lambda out: out + torch.ones(out.shape), lambda out: out * float(out.sum())):
        hook = model.model.norm.register_forward_hook(lambda _, args, out, fault=fault: fault(out))
        with hook, pytest.raises(RuntimeError, match="meta"):
            model(ids)
