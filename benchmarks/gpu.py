"""One GPU against its floor and its peers, at Llama-3-8B's shape in bfloat16.

`--rehearse` runs every row at a toy size on the CPU, to check this file; those times mean nothing.
"""

import argparse
import copy
import json
import statistics
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.llama import modeling_llama as llama

import tp_attention as tpa
from benchmarks.common import check
from tp_attention.attention.batch import Batch
from tp_attention.attention.cached import attend_cached
from tp_attention.attention.core import Scoring
from tp_attention.launch.bench import attention_flops
from tp_attention.launch.shapes import SHAPES
from tp_attention.launch.table import table
from tp_attention.launch.timing import DECODE_STEPS, copy_bandwidth, filled_cache, matmul_rate, repeat, time_decode

K, FP8, TOLERANCE = 1024, torch.float8_e4m3fn, 0.05
BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
Row = tuple[str, float, float | None, dict[str, float]]  # the work, our seconds, the floor's, and each peer's


def main(argv: list[str]) -> int:
    parts = ["core", "layer", "training", "model"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(argv)
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("there is no GPU; --rehearse checks this benchmark on the CPU")
    bench = Bench(args.rehearse)
    rows, failed = [], False
    for part in args.only:
        try:
            for row in getattr(bench, part)():
                rows.append(row)
        except Exception:  # the other parts are still worth their time on a GPU
            failed = True
            traceback.print_exc()
    if args.json:
        print(json.dumps([dict(zip(("work", "seconds", "floor_seconds", "peers"), row, strict=True)) for row in rows]))
        return int(failed)
    lines = [["work", "ms", "x floor", "peers' time over ours"]]
    for work, ours, floor, peers in rows:
        ratios = ", ".join(f"{name} {seconds / ours:.2f}x" for name, seconds in peers.items())
        lines.append([work, f"{ours * 1e3:.3f}", f"{ours / floor:.2f}" if floor else "", ratios])
    print("A rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name(), table(lines), sep="\n")
    return int(failed)


class Bench:
    def __init__(self, rehearse: bool) -> None:
        self.mesh = tpa.init(device="cpu" if rehearse else "cuda")
        self.on_gpu, self.shrink = not rehearse, 256 if rehearse else 1
        self.like = {"device": self.mesh.device, "dtype": torch.float32 if rehearse else torch.bfloat16}
        toy = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99, "head_dim": 16}
        self.config = transformers.LlamaConfig(**SHAPES["llama-3-8b"] | (toy if rehearse else {}))
        self.bandwidth, self.rate = copy_bandwidth(self.mesh), matmul_rate(self.mesh, self.like["dtype"])

    def seconds(self, work: Callable[[], Any], repeats: int = 20) -> float:
        return statistics.median(repeat(work, self.mesh, repeats if self.on_gpu else 1))

    def replayed(self, works: list[Callable[[], Any]]) -> float:
        """Seconds for one of `works`, which all replay from one CUDA graph: no contender pays for its launches."""

        def run() -> None:
            for work in works:
                work()

        run()
        if not self.on_gpu:
            return self.seconds(run) / len(works)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return self.seconds(graph.replay) / len(works)

    def stack(self, context: int, batch: int, ranks: int = 1, dtype: Any = None) -> tuple[Any, tpa.ShardedCache]:
        """Enough layers, each with its own weights and K and V, that nothing is still in L2 when its turn comes."""
        layers = [tpa.GroupedQueryAttention(self.config, mesh=tpa.Mesh(ranks)) for _ in range(8 if ranks == 1 else 16)]
        stack = torch.nn.ModuleList(layers).to(**self.like).eval()
        return stack, filled_cache(stack, context // self.shrink, batch, dtype)

    @torch.inference_mode()
    def core(self) -> Iterator[Row]:
        """The cache write and attention, without projections."""
        for context, batch, ranks in ((32 * K, 1, 1), (128 * K, 1, 1), (8 * K, 16, 1), (128 * K, 1, 8)):
            name = f"core, {context // K}K, batch {batch}" + (f", one rank of {ranks}" if ranks > 1 else "")
            ours, floor, peers = self.one_core(context, batch, ranks, None)
            yield name, ours, floor, peers
            if context == 128 * K:
                yield f"{name}, fp8", *self.one_core(context, batch, ranks, FP8)[:2], {"our bf16": ours}

    def one_core(self, context: int, batch: int, ranks: int, dtype: Any) -> tuple[float, float, dict[str, float]]:
        stack, cache = self.stack(context, batch, ranks, dtype)
        size, held = stack[0].head_dim, slice(0, cache.get_seq_length() + 1)
        q, k, v = (torch.randn(batch, heads // ranks, 1, size, **self.like) for heads in (32, 8, 8))

        def sdpa(layer: Any, folded: bool) -> Tensor:
            queries = q.view(*k.shape[:2], -1, size) if folded else q
            return F.scaled_dot_product_attention(
                queries, *layer.read(slice(0, batch), held, q.dtype), enable_gqa=not folded
            ).view_as(q)

        with cache.extend(batch, 1) as placement:
            step = Batch(torch.zeros(1, 1), placement=placement)
            ours = [partial(attend_cached, q, k, v, step, i, Scoring(size**-0.5)) for i in range(len(stack))]
            check("the decode kernel", ours[0](), sdpa(cache.store.layers[0], True), TOLERANCE)
            seconds, peers = self.replayed(ours), {}
        for backend in BACKENDS if dtype is None else ():
            for folded in (False, True):
                with suppress(RuntimeError), sdpa_kernel(backend):  # not every backend takes every layout
                    peers[backend.name.lower(), folded] = self.replayed(
                        [partial(sdpa, x, folded) for x in cache.store.layers]
                    )
        best = {f"SDPA {min(peers, key=peers.get)[0]}": min(peers.values())} if peers else {}
        return seconds, cache.nbytes / len(stack) / self.bandwidth, best

    @torch.inference_mode()
    def layer(self) -> Iterator[Row]:
        stack, cache = self.stack(128 * K, 1)
        x, past = torch.randn(1, 1, self.config.hidden_size, **self.like), cache.get_seq_length()
        positions = torch.tensor([[past]], device=x.device)

        def concatenating(index: int) -> Tensor:
            attention, stored = stack[index], cache.store.layers[index].states[:, :, :, :past]
            q, k, v = (attention.split_heads(getattr(attention, f"{name}_proj")(x)) for name in "qkv")
            q, k, _ = attention.rope(q, k, positions)
            k, v = (llama.repeat_kv(torch.cat(pair, 2), 4) for pair in zip(stored, (k, v), strict=True))
            return attention.join_heads(F.scaled_dot_product_attention(q, k, v))

        with cache.extend(1, 1) as placement:
            step = Batch(positions, placement=placement)
            ours = [partial(attention.run, x, step, cache, index) for index, attention in enumerate(stack)]
            check("the layer", ours[0](), concatenating(0), TOLERANCE)
            seconds = self.replayed(ours)
        peer = self.replayed([partial(concatenating, index) for index in range(len(stack))])
        floor = (cache.nbytes + sum(p.nbytes for p in stack.parameters())) / len(stack) / self.bandwidth
        yield "layer, decode, 128K", seconds, floor, {"concatenated cache, repeated K/V": peer}

    def training(self) -> Iterator[Row]:
        config = copy.deepcopy(self.config)
        config._attn_implementation = "sdpa"
        theirs, ours = (
            llama.LlamaAttention(config, 0).to(**self.like),
            tpa.GroupedQueryAttention(config).to(**self.like),
        )
        tpa.load_full_state_dict(ours, theirs.state_dict())
        x = torch.randn(1, 8 * K // self.shrink, config.hidden_size, **self.like, requires_grad=True)
        positions, rope = (
            torch.arange(x.shape[1], device=x.device)[None],
            llama.LlamaRotaryEmbedding(config).to(x.device),
        )

        def step(forward: Callable[[], Tensor]) -> Tensor:
            out = forward()
            return torch.autograd.grad(out, [x, *ours.parameters(), *theirs.parameters()], out, allow_unused=True)[0]

        peer = partial(step, lambda: theirs(x, position_embeddings=rope(x, positions), attention_mask=None)[0])
        forms = {"eager": ours} | ({"compiled": torch.compile(ours, fullgraph=True)} if self.on_gpu else {})
        for name, module in forms.items():
            work = partial(step, partial(module, x, positions))
            check("the layer's gradient", work(), peer(), TOLERANCE)
            yield (
                f"layer, forward and backward, 8K, {name}",
                self.seconds(work),
                None,
                {"transformers": self.seconds(peer)},
            )

    @torch.no_grad()
    def model(self) -> Iterator[Row]:
        with self.mesh.device:
            theirs = transformers.AutoModelForCausalLM.from_config(self.config, dtype=self.like["dtype"]).eval()
        ours = tpa.parallelize(copy.deepcopy(theirs), self.mesh)
        ids = torch.randint(self.config.vocab_size, (1, 128 * K // self.shrink + 1), device=self.mesh.device)
        body = sum(parameter.numel() for parameter in ours.model.layers.parameters())
        for context in (4 * K, 128 * K):
            seconds, size, peers = self.generate(ours, theirs, ids[:, : context // self.shrink + 1])
            floor = ((body + ours.lm_head.weight.numel()) * ours.dtype.itemsize + size) / self.bandwidth
            yield f"generate, {context // K}K", seconds, floor, peers
        cache = tpa.ShardedCache(ours, ids.shape[1])

        def prefill() -> None:
            cache.reset()
            ours(ids, past_key_values=cache, logits_to_keep=1)

        flops = 2 * body * ids.shape[1] + attention_flops(ours, ids.shape[1])
        yield "prefill, 128K", self.seconds(prefill, 2), flops / self.rate, {}

    def generate(self, ours: Any, theirs: Any, ids: Tensor) -> tuple[float, int, dict[str, float]]:
        past, peers = ids.shape[1] - 1, {}
        cache = filled_cache(ours, past, 1)

        def copied(into: Any) -> Any:
            into.reset()
            for index, layer in enumerate(cache.store.layers):
                into.update(*layer.states[:, :, :, :past], index)
            return into

        expected = theirs(ids[:, -1:], past_key_values=copied(transformers.DynamicCache())).logits
        check("the model", ours(ids[:, -1:], past_key_values=cache).logits, expected, 2 * TOLERANCE)
        for _ in range(2):  # the first call warms up, and compiles
            cache.crop(past)
            seconds = statistics.median(time_decode(ours, ids, cache))
            peers["dynamic"] = statistics.median(time_decode(theirs, ids, copied(transformers.DynamicCache())))
        static = transformers.StaticCache(self.config, past + DECODE_STEPS + 3)  # `generate` compiles for it on CUDA
        for _ in range(2):
            peers["static, compiled"] = statistics.median(time_decode(theirs, ids, copied(static)))
        return seconds, cache.nbytes, peers
