"""`tp-attention generate`: continue one prompt with a `ShardedCache`, or hand on a file of many."""

import json
import os
import time
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import (
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TextStreamer,
)

from ...hf.compat import CACHE
from ...inference.generation_config import ONLY_WHEN_SAMPLING, choice_settings
from ...inference.requests import Limits
from ...inference.sampling import Vocabulary
from ...inference.sharded_cache import ShardedCache
from ...parallel.communication.agreement import raise_on_all_ranks
from ...parallel.communication.group import Group
from ...parallel.communication.mesh import Mesh
from ..job import Job, prepare, read_prompt
from ..models import load_model, tokenizer_for
from ..offline import prompt_file
from ..offline.texts import StopStrings
from ..ranks import Layout, choose_layout, is_launched, run_on_ranks, say
from ..text import shared_length


def run(args: Namespace) -> int:
    if [args.prompt, args.prompt_file, args.prompts].count(None) != 2:
        raise ValueError(
            "give exactly one of --prompt and --prompt-file, or --prompts for a file of many"
        )
    if args.prompts is not None:
        return prompt_file.run(args)
    if args.output or args.n > 1 or (args.dp or 1) > 1:
        raise ValueError("--output, --n and --dp go with --prompts")
    layout = choose_layout(args.tp, 1, args.device, args.timeout, args.cp)
    if is_launched():
        return run_on_ranks(layout, _prepare_and_generate, args, layout)
    return run_on_ranks(layout, _generate, prepare(args, layout, read_prompt(args)))


def _prepare_and_generate(mesh: Mesh, args: Namespace, layout: Layout) -> None:
    with raise_on_all_ranks(
        mesh.world
    ):  # only one rank can read stdin, and only one host may have the file
        text = read_prompt(args) if mesh.rank == 0 else ""
    _generate(mesh, prepare(args, layout, mesh.world.gather_objects(text)[0]))


def _generate(mesh: Mesh, job: Job) -> None:
    args, tokenizer = job.args, tokenizer_for(job.args.model, job.args.adapter)
    model, stops = (
        load_model(mesh, args.model, job.dtype, args.adapter, job.config_changes),
        StopStrings(tokenizer, args.stop),
    )
    cache = ShardedCache(model, job.capacity, dtype=job.kv_dtype)
    if args.load_cache:
        _reuse(cache, job)
    sampling = _sampling_options(model, job, mesh)

    ids, past = torch.tensor([job.ids], device=mesh.device), cache.get_seq_length()
    unread = len(job.ids) - past
    bar = tqdm(
        total=unread,
        desc="prefill",
        unit="tok",
        leave=False,
        disable=mesh.rank > 0 or unread <= cache.chunk_size,
    )
    cache.on_prefill = bar.update
    stream = _Stream(tokenizer, bar, stops, prints=mesh.rank == 0 and not args.json)
    criteria = [
        lambda ids, *_, **__: ids.new_tensor([stops(ids[0, len(job.ids) :].tolist())]).bool()
    ]
    with torch.inference_mode():
        if args.save_cache:  # now, since a sliding window could not be cropped back later
            if job.lasting > past:
                model(ids[:, past : job.lasting], logits_to_keep=1, **{CACHE: cache})
            saving_started, held = time.perf_counter(), job.ids[: cache.get_seq_length()]
            notes = {
                "text": job.text,
                "token_ids": json.dumps(held),
                "config_changes": json.dumps(job.config_changes),
            }
            notes |= {"day": job.day.isoformat()} | (
                {} if job.system is None else {"system": job.system}
            )
            cache.save(args.save_cache, notes)
            stream.start += time.perf_counter() - saving_started
        out = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=args.max_new_tokens, **{CACHE: cache},
            do_sample=False, num_beams=1, cache_implementation=None, streamer=stream,
            stopping_criteria=criteria * bool(args.stop), **sampling,
        )  # fmt: skip

    new, times = out[0, len(job.ids) :].tolist(), stream.times
    prefill, decode = (
        unread / (times[0] - stream.start),
        (len(new) - 1) / (times[-1] - times[0]) if new[1:] else None,
    )
    if args.json and mesh.rank == 0:
        text = stops.text(new)
        speeds = {"prefill_tokens_per_second": prefill, "decode_tokens_per_second": decode}
        print(
            json.dumps(
                {
                    "text": text,
                    "token_ids": new,
                    "prompt_tokens": len(job.ids),
                    "reused_tokens": past,
                }
                | speeds
            )
        )
    elif not args.json:
        say(
            f"{unread} tokens read at {prefill:.0f}/s, {len(new)} written"
            + (f" at {decode:.1f}/s" if decode else "")
        )


def _sampling_options(model: PreTrainedModel, job: Job, mesh: Mesh) -> dict[str, Any]:
    """Arguments with which a greedy `generate` picks what an `Engine` would. It applies the penalties by itself."""
    args = job.args
    settings = {
        name: x
        for name, x in choice_settings(model.generation_config).items()
        if name in ONLY_WHEN_SAMPLING
    }
    limits = Limits(
        model.config.vocab_size, (), len(job.ids) + args.max_new_tokens, False, settings
    )
    sampling = limits.sampling(args.temperature, args.top_p, args.top_k, None, None)
    drawn = mesh.cp_tp.gather_objects(int.from_bytes(os.urandom(8)))[0]
    (request,) = limits.requests([job.ids], args.max_new_tokens, 1, args.seed, drawn)
    key = torch.tensor([request.key], device=mesh.device)

    def add_noise(ids: Tensor, scores: Tensor) -> Tensor:
        whole = Vocabulary(Group(), (range(scores.shape[1]),))
        return whole.scores(scores, sampling, key, torch.full_like(key, ids.shape[1]))

    options: dict[str, Any] = {"logits_processor": LogitsProcessorList([_refuse_nan, add_noise])}
    if args.repetition_penalty is not None:
        options["repetition_penalty"] = args.repetition_penalty
    return options


def _refuse_nan(ids: Tensor, scores: Tensor) -> Tensor:
    if not scores.amax(-1).isfinite().all():
        raise ValueError(
            f"the logits for token {ids.shape[1] + 1} are NaN or infinite: the weights are damaged or have diverged, "
            "or float16 has overflowed (try --dtype bfloat16)"
        )
    return scores


def _reuse(cache: ShardedCache, job: Job) -> None:
    """Keep as much of the saved cache as this prompt starts with."""
    held = json.loads(cache.load(job.args.load_cache)["token_ids"])
    common = shared_length(held, job.ids[:-1])
    try:
        cache.crop(common - len(held))
    except ValueError:  # past a sliding window
        cache.reset()
    if cache.get_seq_length() < len(held) // 2:
        say(
            f"warning: this prompt shares little with {job.args.load_cache}; was --raw the same when it was saved?"
        )


class _Stream(TextStreamer):
    """Notes when each token arrives, and prints it unless it may be part of a stop string."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, bar: tqdm, stops: StopStrings, prints: bool
    ) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self.bar, self.prints, self.start = bar, prints, time.perf_counter()
        self.times: list[float] = []
        self.stops, self.held = stops, ""

    def put(self, value: Tensor) -> None:
        if value.ndim == 1:  # the prompt has two dimensions
            self.times.append(time.perf_counter())
            self.bar.close()
            if self.prints:
                super().put(value)

    def end(self) -> None:
        if self.prints:
            super().end()

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        text = self.held + text
        unsure = 0 if stream_end else max(map(len, self.stops.strings), default=1) - 1
        count = max(0, min(len(self.stops.cut(text)), len(text) - unsure))
        self.held = text[count:]
        super().on_finalized_text(text[:count], stream_end)
