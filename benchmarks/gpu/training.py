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
    """Run forward and the whole backward, and return the gradient of `x`."""
    out = forward()
    return torch.autograd.grad(out, [x, *layer.parameters()], out)[0]


def inputs(bench: Bench, length: int) -> tuple[Tensor, Tensor]:
    """Make one row of hidden states, and its positions."""
    x = bench.randn(1, length, bench.config.hidden_size).requires_grad_()
    return x, torch.arange(length, device=x.device)[None]


def plain(bench: Bench) -> Iterator[Row]:
    """Time a causal layer against transformers' own."""
    config = copy.deepcopy(bench.config)
    config._attn_implementation = "sdpa"
    x, positions = inputs(bench, 8 * K // bench.shrink)
    theirs = llama.LlamaAttention(config, 0).to(bench.device, bench.dtype)
    ours = tpa.GroupedQueryAttention(config).to(bench.device, bench.dtype)
    tpa.load_full_state_dict(ours, theirs.state_dict())
    rope = llama.LlamaRotaryEmbedding(config).to(x.device)

    def their_forward() -> Tensor:
        return theirs(x, position_embeddings=rope(x, positions), attention_mask=None)[0]

    def our_forward() -> Tensor:
        return ours.run(x, Batch(positions), None, 0)

    their_step = partial(step, theirs, x, their_forward)
    our_step = partial(step, ours, x, our_forward)
    check("the layer's gradient", our_step(), their_step(), TOLERANCE)
    yield Row(
        work="layer, forward and backward, 8K",
        seconds=bench.seconds(our_step),
        peers={"transformers": bench.seconds(their_step)},
    )


def masks(bench: Bench) -> Iterator[Row]:
    """Time a layer under each kind of mask.

    The floor is the time that the FLOPs which the mask leaves would take at the plain layer's rate.
    """
    length = 16 * K // bench.shrink
    layer = tpa.GroupedQueryAttention(bench.config).to(bench.device, bench.dtype)
    x, positions = inputs(bench, length)
    document_length = max(2, length // 128)
    window = length // 16
    real_tokens = length * 3 // 4

    def flops(pairs: float) -> float:
        """Count those of a step in which that many pairs of a query and a key are scored."""
        # Backward takes twice a projection's products, and 2.5 times attention's.
        projections = 6 * length * sum(parameter.numel() for parameter in layer.parameters())
        attention = 14 * layer.q_proj.out_features * pairs
        return projections + attention

    def timed(
        checked: slice, window: int | None = None, softcap: float | None = None, **batch: object
    ) -> float:
        """The `checked` tokens see only each other, so a plain pass over them must agree."""

        def forward() -> Tensor:
            return layer.run(x, Batch(positions, **batch), None, 0)

        layer.window = None
        layer.softcap = None
        expected = layer(x[:, checked], positions[:, checked]).detach()
        layer.window = window
        layer.softcap = softcap
        check("the layer", forward()[:, checked].detach(), expected, TOLERANCE)
        return bench.seconds(partial(step, layer, x, forward), repeats=10)

    name = "layer, forward and backward, 16K"
    plain_seconds = timed(slice(0, document_length))
    rate = flops(length**2 / 2) / plain_seconds
    yield Row(name, plain_seconds)

    documents = [[document_length] * (length // document_length)]
    seconds = timed(slice(document_length, 2 * document_length), documents=documents)
    yield Row(f"{name}, 128 documents", seconds, flops(length * document_length / 2) / rate)

    seconds = timed(slice(-real_tokens, None), padding=positions >= length - real_tokens)
    yield Row(f"{name}, a quarter padding", seconds, flops(real_tokens**2 / 2) / rate)

    seconds = timed(slice(0, window), window=window)
    yield Row(f"{name}, window 1K", seconds, flops(window * (length - window / 2)) / rate)

    seconds = timed(slice(0, window), softcap=50.0)
    yield Row(f"{name}, softcap", seconds, plain_seconds)
