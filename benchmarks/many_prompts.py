"""`Engine` against transformers' best: on a GPU at Llama-3-8B's shape, or else on two CPU ranks.

Each CPU rank has one thread, and transformers gets the same two cores as one process. All
contenders have the same random weights.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers

import tp_attention as tpa
from benchmarks.common import check, on_cpu_ranks, peak_memory
from tp_attention.inference.engine import limits_of, serve
from tp_attention.inference.requests import Sampling
from tp_attention.launch.measuring.timing import time_decode, timed
from tp_attention.launch.shapes import SHAPES

QUESTIONS = 16  # about one document
QUESTION = 16  # tokens
ANSWER = 24  # tokens
PATIENCE = 6  # a peer that can be stopped gets this many times our own time


class Contest:
    """Our model and transformers', and the random prompts for both."""

    def __init__(self, mesh: tpa.Mesh) -> None:
        self.mesh = mesh
        self.on_gpu = mesh.device.type == "cuda"
        self.random = np.random.default_rng(0)
        if self.on_gpu:
            shape = SHAPES["llama-3-8b"]
            dtype = torch.bfloat16
        else:
            changes = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 10}
            shape = SHAPES["smollm2-135m"] | changes
            dtype = torch.float32
        config = transformers.LlamaConfig(**shape, eos_token_id=None)
        torch.manual_seed(0)
        with mesh.device:
            self.theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        self.ours = tpa.parallelize(copy.deepcopy(self.theirs), mesh)

    def text(self, length: int) -> list[int]:
        return self.random.integers(1, self.theirs.config.vocab_size, length).tolist()

    def uneven(self, count: int, longest: int) -> tuple[list[list[int]], list[int]]:
        """Return prompts, of lengths that are even on a log scale, and their answers' lengths."""
        lengths = self._shuffled(np.geomspace(20, longest, 40).round().astype(int), count)
        answers = self._shuffled(np.linspace(8, 128, 40).astype(int), count)
        return [self.text(length) for length in lengths], answers

    def _shuffled(self, values: np.ndarray, count: int) -> list[int]:
        rounds = [self.random.permutation(values) for _ in range(count // len(values))]
        return np.concatenate(rounds).tolist()

    def peer(self, work: Callable[[], float]) -> float:
        """Run a peer's timer on the first rank, with the other ranks' cores."""
        seconds = 0.0
        threads = torch.get_num_threads()
        if self.mesh.rank == 0:
            torch.set_num_threads(threads * self.mesh.size)
            seconds = work()
            torch.set_num_threads(threads)
        if self.mesh.size > 1:
            dist.barrier()  # sleeps
        return self.mesh.world.gather_objects(seconds)[0]

    def check(self, prompt: list[int], completion: Any) -> None:
        ids = torch.tensor([prompt + completion.token_ids], device=self.mesh.device)
        count = len(completion.token_ids)
        logits = self.theirs(ids[:, :-1], logits_to_keep=count).logits[0].float()
        expected = logits.log_softmax(1).gather(1, ids[0, -count:, None])[:, 0].cpu()
        check("Engine", torch.tensor(completion.logprobs), expected, 0.05 if self.on_gpu else 1e-3)


def step_seconds(engine: tpa.Engine, prompts: list[list[int]], count: int = ANSWER) -> float:
    """Return the median time of the last passes of a call, which are decode steps."""
    requests = limits_of(engine).requests(prompts, count, 1, 0, 0)
    times = [time.perf_counter() for _ in serve(engine, requests, Sampling())][-count + 4 :]
    return statistics.median(after - before for before, after in pairwise(times))


def uneven(contest: Contest) -> Iterator[str]:
    """Forty prompts of very different lengths."""
    prompts, answers = contest.uneven(40, 3500)
    engine = tpa.Engine(contest.ours, 1 << 15)
    if contest.on_gpu:  # compiles and captures, on other tokens
        engine.generate([contest.text(len(prompt)) for prompt in prompts], answers)
    completions = []
    seconds = timed(lambda: completions.extend(engine.generate(prompts, answers)), contest.mesh)
    contest.check(prompts[0], completions[0])

    if not contest.on_gpu:  # a hook would turn the graphs off
        fed = []
        embedding = contest.ours.model.embed_tokens
        with embedding.register_forward_pre_hook(lambda _, args: fed.append(args[0].numel())):
            engine.generate(prompts, answers)
        needed = sum(map(len, prompts)) + sum(answers) - len(prompts)
        yield f"40 prompts: {sum(fed) / needed:.3f}x the {needed} tokens needed"
    yield f"40 prompts: {seconds:.2f} s"

    batch_sizes = (20, 10) if contest.on_gpu else (2, 4, 8)
    for size in batch_sizes:
        peer = contest.peer(partial(_time_sorted_batches, contest, prompts, answers, size))
        yield f"40 prompts: sorted batches of {size} take {peer / seconds:.2f}x as long"

    limit = PATIENCE * seconds
    ratio = contest.peer(partial(_time_continuous, contest, prompts, answers, limit)) / seconds
    over = "over " if ratio >= PATIENCE else ""
    yield f"40 prompts: generate_batch's continuous batching takes {over}{ratio:.2f}x as long"


def _time_sorted_batches(
    contest: Contest, prompts: list[list[int]], answers: list[int], size: int
) -> float:
    device = contest.mesh.device

    def work() -> None:
        rows = sorted(zip(prompts, answers, strict=True), key=lambda row: len(row[0]))
        for start in range(0, len(rows), size):
            texts, counts = zip(*rows[start : start + size], strict=True)
            padded = [[0] * (len(texts[-1]) - len(text)) + text for text in texts]
            ids = torch.tensor(padded, device=device)
            contest.theirs.generate(
                ids, attention_mask=ids > 0, max_new_tokens=max(counts), pad_token_id=0
            )

    return timed(work, tpa.Mesh(device=device))


def _time_continuous(
    contest: Contest, prompts: list[list[int]], answers: list[int], limit: float
) -> float:
    """Time transformers' continuous batching, and stop it after `limit` seconds."""
    settings = transformers.ContinuousBatchingConfig(
        num_blocks=256, max_batch_tokens=4096 if contest.on_gpu else 512
    )
    options = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=128)
    manager = contest.theirs.init_continuous_batching(options, continuous_batching_config=settings)
    manager.warmup()
    manager.start()
    try:
        start = time.perf_counter()
        for prompt, answer in zip(prompts, answers, strict=True):
            manager.add_request(prompt, max_new_tokens=answer)
        counts = []
        while len(counts) < len(prompts):
            left = start + limit - time.perf_counter()
            if left <= 0:
                break
            result = manager.get_result(timeout=left)
            if result:
                counts.append(len(result.generated_tokens))
        seconds = time.perf_counter() - start
    finally:
        manager.stop(hard_stop=True)
    if sorted(counts) != sorted(answers) and seconds < limit:
        raise ValueError("transformers' continuous batching failed")
    return seconds


def document(contest: Contest) -> Iterator[str]:
    """Many questions about one long document."""
    length = 2**17 if contest.on_gpu else 2**13
    config = contest.theirs.config
    text = contest.text(length)
    engine = tpa.Engine(contest.ours, length + QUESTIONS * (QUESTION + ANSWER))
    questions = [text + contest.text(QUESTION) for _ in range(QUESTIONS)]
    together = step_seconds(engine, questions)
    alone = step_seconds(engine, questions[:1])

    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    one_copy = per_token * length * contest.ours.dtype.itemsize
    stored = sum(contest.mesh.tp.gather_objects(engine.nbytes)) / one_copy
    computed = engine.prefilled_tokens / length
    del engine
    name = f"{QUESTIONS} questions"
    yield f"{name}: {stored:.3f}x one copy stored, {computed:.3f}x computed"
    slowdown = together / alone
    yield f"{name}: a step takes {together * 1e3:.2f} ms, {slowdown:.2f}x a single question's"
    yield f"{name}: one at a time takes {QUESTIONS * alone / together:.2f}x as long"

    copies = (2,) if contest.on_gpu else (4, QUESTIONS)  # no GPU holds 16
    for rows in copies:
        peer = contest.peer(partial(_time_repeated_cache, contest, length, rows))
        yield f"{name}: a DynamicCache repeated {rows} times takes {peer / together:.2f}x as long"


def _time_repeated_cache(contest: Contest, length: int, rows: int) -> float:
    """Time one token for each question, when transformers takes `rows` of them at a time."""
    config = contest.theirs.config
    device = contest.mesh.device
    shape = (rows, config.num_key_value_heads, length, config.head_dim)
    states = torch.randn(shape, device=device, dtype=contest.ours.dtype)
    cache = transformers.DynamicCache()
    for index in range(config.num_hidden_layers):
        cache.update(states, states, index)
    ids = torch.ones(rows, length + 1, dtype=torch.long, device=device)
    return statistics.median(time_decode(contest.theirs, ids, cache)) * QUESTIONS / rows


def tenfold(contest: Contest) -> Iterator[str]:
    """Ten times the prompts, through a pool that is full either way."""
    pool_tokens = 2**15 if contest.on_gpu else 2**12
    count = 120 if contest.on_gpu else 40
    engine = tpa.Engine(contest.ours, pool_tokens)
    engine.generate(*contest.uneven(count, 300))  # warms up
    few_seconds, few_bytes = _cost(contest, engine, count)
    many_seconds, many_bytes = _cost(contest, engine, 10 * count)
    yield (
        f"ten times the prompts: {many_seconds / few_seconds:.2f}x the time a prompt, "
        f"{many_bytes / few_bytes:.2f}x the pool and peak"
    )


def _cost(contest: Contest, engine: tpa.Engine, count: int) -> tuple[float, int]:
    """Return the seconds for each of `count` prompts, and the bytes of the pool and the peak."""
    prompts, answers = contest.uneven(count, 300)
    seconds = []

    def run() -> None:
        seconds.append(timed(lambda: engine.generate(prompts, answers), contest.mesh))

    if contest.on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        peak = torch.cuda.max_memory_allocated() - before
    else:
        peak = peak_memory(run)
    return seconds[0] / count, peak + engine.nbytes


PARTS = {"document": document, "tenfold": tenfold, "uneven": uneven}


@torch.no_grad()
def compare(mesh: tpa.Mesh, parts: list[str]) -> None:
    contest = Contest(mesh)
    for part in parts:
        for line in PARTS[part](contest):
            if mesh.rank == 0:
                print(line, flush=True)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=["document", "uneven", "tenfold"]
    )
    parts = parser.parse_args(argv).only
    if not torch.cuda.is_available():
        return on_cpu_ranks(2, 1, compare, parts)
    compare(tpa.init(), parts)
    return 0
