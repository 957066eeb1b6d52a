"""An attention layer, forward and backward."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

import tp_attention as tpa
from benchmarks.common import check
from benchmarks.gpu.bench import TOLERANCE, Bench, K, Row
from tp_attention.attention.batch import Batch


def step(layer: nn.Module, x: Tensor, forward: Callable[[], Tensor]) -> Tensor:
    out = forward()
    return torch.autograd.grad(out, [x, *layer.parameters()], out)[0]


def inputs(bench: Bench, length: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(1, length, bench.config.hidden_size, **bench.like, requires_grad=True)
    return x, torch.arange(length, device=x.device)[None]


def plain(bench: Bench) -> Iterator[Row]:
    config, (x, positions) = copy.deepcopy(bench.config), inputs(bench, 8 * K // bench.shrink)
    config._attn_implementation = "sdpa"
    theirs, ours = (
        llama.LlamaAttention(config, 0).to(**bench.like),
        tpa.GroupedQueryAttention(config).to(**bench.like),
    )
    tpa.load_full_state_dict(ours, theirs.state_dict())
    rope = llama.LlamaRotaryEmbedding(config).to(x.device)
    peer = partial(
        step,
        theirs,
        x,
        lambda: theirs(x, position_embeddings=rope(x, positions), attention_mask=None)[0],
    )
    work = partial(step, ours, x, lambda: ours.run(x, Batch(positions), None, 0))
    check("the layer's gradient", work(), peer(), TOLERANCE)
    yield (
        "layer, forward and backward, 8K",
        bench.seconds(work),
        None,
        {"transformers": bench.seconds(peer)},
    )


def masks(bench: Bench) -> Iterator[Row]:
    """The floor is the time that the FLOPs which the mask leaves would take at the plain layer's rate."""
    length, layer = 16 * K // bench.shrink, tpa.GroupedQueryAttention(bench.config).to(**bench.like)
    (x, positions), size, window, real = (
        inputs(bench, length),
        max(2, length // 128),
        length // 16,
        length * 3 // 4,
    )

    def flops(pairs: float) -> float:
        """Backward takes twice a projection's products, and 2.5 times attention's."""
        return (
            6 * length * sum(p.numel() for p in layer.parameters())
            + 14 * layer.q_proj.out_features * pairs
        )

    def timed(
        kept: slice, window: int | None = None, softcap: float | None = None, **described: object
    ) -> float:
        """The `kept` tokens see each other alone, so their outputs are those of a plain pass over them."""
        layer.window = layer.softcap = None
        expected = layer(x[:, kept], positions[:, kept]).detach()
        layer.window, layer.softcap = window, softcap
        check(
            "the layer",
            layer.run(x, Batch(positions, **described), None, 0)[:, kept].detach(),
            expected,
            TOLERANCE,
        )
        return bench.seconds(
            partial(step, layer, x, lambda: layer.run(x, Batch(positions, **described), None, 0)),
            10,
        )

    whole = timed(slice(0, size))
    rate, name = flops(length**2 / 2) / whole, "layer, forward and backward, 16K"
    yield name, whole, None, {}
    packed = timed(slice(size, 2 * size), documents=[[size] * (length // size)])
    yield f"{name}, 128 documents", packed, flops(length * size / 2) / rate, {}
    padded = timed(slice(-real, None), padding=positions >= length - real)
    yield f"{name}, a quarter padding", padded, flops(real**2 / 2) / rate, {}
    yield (
        f"{name}, window 1K",
        timed(slice(0, window), window),
        flops(window * (length - window / 2)) / rate,
        {},
    )
    yield f"{name}, softcap", timed(slice(0, window), softcap=50.0), whole, {}
