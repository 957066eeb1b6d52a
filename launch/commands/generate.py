"""`tp-attention generate`: continue one prompt with a `ShardedCache`, or hand on a file of many."""

import json
import secrets
import time
from argparse import Namespace

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import (
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TextStreamer,
)

from ...hf.compat import CACHE, Arguments
from ...inference.generation_config import ONLY_WHEN_SAMPLING, choice_settings
from ...inference.limits import Limits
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
    """Run the subcommand, and return its exit status."""
    sources = [each for each in (args.prompt, args.prompt_file, args.prompts) if each is not None]
    if len(sources) != 1:
        raise ValueError(
            "give exactly one of --prompt and --prompt-file, or --prompts for a file of many"
        )
    if args.image:
        for name in ("prompts", "raw", "save_cache", "load_cache"):
            if getattr(args, name):
                raise ValueError(f"--image does not go with --{name.replace('_', '-')}")
    if args.prompts is not None:
        return prompt_file.run(args)
    if args.output or args.n > 1 or (args.dp or 1) > 1:
        raise ValueError("--output, --n and --dp go with --prompts")

    layout = choose_layout(tp=args.tp, dp=1, device=args.device, timeout=args.timeout, cp=args.cp)
    if is_launched():
        return run_on_ranks(layout, _prepare_and_generate, args, layout)
    job = prepare(args, layout, read_prompt(args))  # so that bad input starts no rank
    return run_on_ranks(layout, _generate, job)


def _prepare_and_generate(mesh: Mesh, args: Namespace, layout: Layout) -> None:
    # Only one rank can read stdin, and only one host may have the file.
    with raise_on_all_ranks(mesh.world):
        text = read_prompt(args) if mesh.rank == 0 else ""
    text = mesh.world.gather_objects(text)[0]
    _generate(mesh, prepare(args, layout, text))


def _generate(mesh: Mesh, job: Job) -> None:
    args = job.args
    tokenizer = tokenizer_for(args.model, args.adapter)
    stops = StopStrings(tokenizer, args.stop)
    model = load_model(
        mesh,
        args.model,
        job.dtype,
        adapter=args.adapter,
        config_changes=job.config_changes,
        with_towers=bool(job.media),
    )
    cache = ShardedCache(model, job.capacity, dtype=job.kv_dtype)
    if args.load_cache:
        _load_cache(cache, job)
    options = _sampling_options(model, job, mesh)
    for name, x in job.media.items():
        options[name] = x.to(mesh.device, job.dtype if x.is_floating_point() else None)
    if args.stop:
        options["stopping_criteria"] = [_StopAtStrings(stops, len(job.ids))]

    ids = torch.tensor([job.ids], device=mesh.device)
    reused = cache.get_seq_length()
    bar = _prefill_bar(cache, len(job.ids) - reused, mesh)
    stream = _Stream(tokenizer, bar, stops, prints=mesh.rank == 0 and not args.json)
    with torch.inference_mode():
        if args.save_cache:  # now, since a sliding window could not be cropped back later
            if job.lasting > reused:
                model(ids[:, reused : job.lasting], logits_to_keep=1, **{CACHE: cache})
            saving_started = time.perf_counter()
            _save_cache(cache, job)
            stream.start += time.perf_counter() - saving_started  # it is no part of the prefill
        out = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=args.max_new_tokens,
            cache_implementation=None,
            streamer=stream,
            **{CACHE: cache},
            **options,
        )
    if mesh.rank == 0:
        _report(job, out[0, len(job.ids) :].tolist(), reused, stream)


def _prefill_bar(cache: ShardedCache, tokens: int, mesh: Mesh) -> tqdm:
    """Show the progress of a prompt that takes several chunks."""
    is_shown = mesh.rank == 0 and tokens > cache.chunk_size
    bar = tqdm(total=tokens, desc="prefill", unit="tok", leave=False, disable=not is_shown)
    cache.on_prefill = bar.update
    return bar


def _report(job: Job, new_ids: list[int], reused: int, stream: "_Stream") -> None:
    prefilled = len(job.ids) - reused
    prefill_speed = prefilled / (stream.times[0] - stream.start)
    decode_speed = None
    if len(new_ids) > 1:
        decode_speed = (len(new_ids) - 1) / (stream.times[-1] - stream.times[0])

    if job.args.json:
        report = {
            "text": stream.stops.text(new_ids),
            "token_ids": new_ids,
            "prompt_tokens": len(job.ids),
            "reused_tokens": reused,
            "prefill_tokens_per_second": prefill_speed,
            "decode_tokens_per_second": decode_speed,
        }
        print(json.dumps(report))
    else:
        summary = f"{prefilled} tokens read at {prefill_speed:.0f}/s, {len(new_ids)} written"
        if decode_speed:
            summary += f" at {decode_speed:.1f}/s"
        say(summary)


def _sampling_options(model: PreTrainedModel, job: Job, mesh: Mesh) -> Arguments:
    """Return the arguments with which `generate` picks the tokens that an `Engine` would.

    transformers never samples here. Our sampler turns the logits into scores, and a greedy search
    takes the best. Before that, transformers applies the penalties and any other setting that
    changes the logits, also those that an `Engine` refuses.
    """
    args = job.args
    settings = choice_settings(model.generation_config)
    limits = Limits(
        vocab_size=model.config.get_text_config().vocab_size,
        max_tokens=len(job.ids) + args.max_new_tokens,
        generation_settings={key: settings[key] for key in ONLY_WHEN_SAMPLING if key in settings},
    )
    sampling = limits.sampling(args.temperature, top_p=args.top_p, top_k=args.top_k)
    drawn = mesh.cp_tp.gather_objects(secrets.randbits(64))[0]
    (request,) = limits.requests([job.ids], args.max_new_tokens, n=1, seed=args.seed, drawn=drawn)
    random_key = torch.tensor([request.random_key], device=mesh.device)

    def sampling_scores(ids: Tensor, logits: Tensor) -> Tensor:
        vocabulary = Vocabulary(Group(), (range(logits.shape[1]),))  # every rank has all of it
        position = torch.full_like(random_key, ids.shape[1])
        return vocabulary.scores(logits, sampling, random_key, position)

    options = {
        "do_sample": False,
        "num_beams": 1,
        "logits_processor": LogitsProcessorList([_refuse_nan, sampling_scores]),
    }
    if args.repetition_penalty is not None:
        options["repetition_penalty"] = args.repetition_penalty
    return options


def _refuse_nan(ids: Tensor, scores: Tensor) -> Tensor:
    if not scores.amax(-1).isfinite().all():
        raise ValueError(
            f"the logits for token {ids.shape[1] + 1} are NaN or infinite: the weights are damaged "
            "or have diverged, or float16 has overflowed (try --dtype bfloat16)"
        )
    return scores


def _load_cache(cache: ShardedCache, job: Job) -> None:
    """Keep as much of the saved cache as this prompt starts with."""
    path = job.args.load_cache
    saved_ids = json.loads(cache.load(path)["token_ids"])
    surplus = len(saved_ids) - shared_length(saved_ids, job.ids[:-1])
    try:
        cache.crop(-surplus)
    except ValueError:  # a sliding window has dropped tokens that the shorter text needs
        cache.reset()
    if cache.get_seq_length() < len(saved_ids) // 2:
        say(
            f"warning: this prompt shares little with {path}; was --raw the same when it was saved?"
        )


def _save_cache(cache: ShardedCache, job: Job) -> None:
    """Save it with all that a later command needs to get the same tokens from the same text."""
    notes = {
        "text": job.text,
        "token_ids": json.dumps(job.ids[: cache.get_seq_length()]),
        "config_changes": json.dumps(job.config_changes),
        "day": job.day.isoformat(),
    }
    if job.system is not None:
        notes["system"] = job.system
    cache.save(job.args.save_cache, notes)


class _StopAtStrings:
    """A stopping criterion for one row: its new tokens have reached a stop string."""

    def __init__(self, stops: StopStrings, prompt_length: int) -> None:
        self._stops = stops
        self._prompt_length = prompt_length

    def __call__(self, ids: Tensor, scores: Tensor, **kwargs: object) -> Tensor:
        has_stopped = self._stops(ids[0, self._prompt_length :].tolist())
        return ids.new_tensor([has_stopped], dtype=torch.bool)


class _Stream(TextStreamer):
    """Notes when each token arrives, and prints its text unless that may begin a stop string."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, bar: tqdm, stops: StopStrings, prints: bool
    ) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self.stops = stops
        self.start = time.perf_counter()
        self.times: list[float] = []
        self._bar = bar
        self._prints = prints
        self._unprinted = ""

    def put(self, value: Tensor) -> None:
        if value.ndim != 1:  # this is the prompt
            return
        self.times.append(time.perf_counter())
        self._bar.close()
        if self._prints:
            super().put(value)

    def end(self) -> None:
        if self._prints:
            super().end()

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        text = self._unprinted + text
        printable = len(self.stops.before_first(text))
        if not stream_end:
            # The last characters may yet turn out to be the start of a stop string.
            undecided = max(map(len, self.stops.strings), default=1) - 1
            printable = min(printable, max(0, len(text) - undecided))
        self._unprinted = text[printable:]
        super().on_finalized_text(text[:printable], stream_end)
