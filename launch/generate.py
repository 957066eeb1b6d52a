"""`tp-attention generate`: continue a prompt on the tuned path."""

import io
import json
import math
import os
import sys
import time
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, TextStreamer

from ..cache import ShardedCache
from ..cache.files import read_header
from ..hf.loading import from_pretrained
from ..parallel.agreement import together
from ..parallel.mesh import Mesh
from ..rope import rope_settings
from .footprint import Footprint, readable
from .models import checked_config, dtypes, fetch_weights, load_tokenizer
from .ranks import Layout, choose_layout, is_first_rank, is_launched, run_on_ranks
from .text import encode_chat, shared_length

SEPARATOR = "\n\n"  # between a saved cache's text and the next prompt


@dataclass
class Job:
    args: Namespace
    text: str
    ids: list[int]
    lasting: int  # how many of them stay the same when more text follows
    capacity: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    config_changes: dict[str, Any]


def run(args: Namespace) -> int:
    if (args.prompt is None) == (args.prompt_file is None):
        raise ValueError("give exactly one of --prompt and --prompt-file")
    layout = choose_layout(args.tp, 1, args.device, args.timeout)
    if is_launched():
        return run_on_ranks(layout, _prepare_and_generate, args, layout)
    return run_on_ranks(layout, _generate, _prepare(args, layout, _read_prompt(args)))


def _prepare_and_generate(mesh: Mesh, args: Namespace, layout: Layout) -> None:
    with together(mesh.world_host):  # only one rank can read stdin, and only one host may have the file
        text = _read_prompt(args) if mesh.rank == 0 else None
    _generate(mesh, _prepare(args, layout, mesh.world_host.gather_objects(text)[0]))


def _read_prompt(args: Namespace) -> str:
    text = args.prompt
    if text is None:
        data = sys.stdin.buffer.read() if args.prompt_file == "-" else Path(args.prompt_file).read_bytes()
        try:
            text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().strip("\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"{args.prompt_file} is not UTF-8 text ({error.reason} at byte {error.start})") from None
    if not text.strip():
        raise ValueError("the prompt is empty")
    return text


def _prepare(args: Namespace, layout: Layout, text: str) -> Job:
    config, tokenizer = checked_config(args.model, layout.tp), load_tokenizer(args.model)
    saved = read_header(args.load_cache) if args.load_cache else {"length": 0, "notes": {}}
    if args.load_cache and not {"text", "token_ids"} <= saved["notes"].keys():
        raise ValueError(f"{args.load_cache} was not written by --save-cache, so its text is unknown")
    if not text.startswith(earlier := saved["notes"].get("text", "")):
        text = earlier + SEPARATOR + text
    if args.save_cache and (Path(args.save_cache).is_dir() or not Path(args.save_cache).parent.is_dir()):
        raise ValueError(f"--save-cache needs a file in a folder that exists, got {args.save_cache}")

    def encode(text: str) -> list[int]:
        if args.raw or not tokenizer.chat_template:
            return tokenizer(text)["input_ids"]
        return encode_chat(tokenizer, [{"role": "user", "content": text}], wants_reply=True)[0]

    ids = encode(text)
    lasting = shared_length(ids[:-1], encode(f"{text}{SEPARATOR}?")) if args.save_cache else 0
    capacity = max(len(ids) + args.max_new_tokens, saved["length"])
    changes = json.loads(saved["notes"].get("config_changes", "{}"))
    if args.rope_scaling and (args.rope_scaling[1] or not changes):
        changes = _scaled_rope(config, *args.rope_scaling, capacity)
    if len(ids) > (trained := changes.get("max_position_embeddings", config.max_position_embeddings)):
        _say(f"warning: the prompt's {len(ids)} tokens exceed the model's {trained}; --rope-scaling yarn extends that")

    dtype, kv_dtype = dtypes(args, torch.float32 if layout.device == "cpu" else config.dtype or torch.bfloat16)
    _check_memory(Footprint(config, layout.tp, dtype, kv_dtype), capacity, layout)
    if args.adapter:
        from ..hf.lora import read_adapter

        read_adapter(args.adapter)
    fetch_weights(args.model)
    return Job(args, text, ids, lasting, capacity, dtype, kv_dtype, changes)


def _scaled_rope(config: Any, kind: str, factor: float | None, tokens: int) -> dict[str, Any]:
    per_layer_type = "full_attention" in config.rope_parameters  # windows see no long distances, and stay
    current = rope_settings(config, "full_attention")
    if current["rope_type"] != "default":
        raise ValueError(f"--rope-scaling cannot be added to this model's own {current['rope_type']} scaling")
    trained = config.max_position_embeddings
    factor = float(factor or math.ceil(tokens / trained))
    scaled = current | {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaled["original_max_position_embeddings"] = trained
    parameters = config.rope_parameters | {"full_attention": scaled} if per_layer_type else scaled
    return {"rope_parameters": parameters, "max_position_embeddings": int(trained * factor)}


def _check_memory(footprint: Footprint, tokens: int, layout: Layout) -> None:
    needs = [(footprint.weights[rank], footprint.cache(rank, tokens)) for rank in range(layout.tp)]
    if layout.device == "cuda":
        (weights, cache), memory = max(needs, key=sum), torch.cuda.get_device_properties(0).total_memory
    else:  # the ranks of a host share its memory
        weights, cache = map(sum, zip(*needs[: int(os.environ.get("LOCAL_WORLD_SIZE", layout.tp))], strict=True))
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if weights + cache > memory:
        raise ValueError(
            f"a cache of {tokens} tokens ({readable(cache)}) and the weights ({readable(weights)}) do not fit in "
            f"{readable(memory)}; try a lower --max-new-tokens, --kv-dtype fp8 or more ranks (see `tp-attention plan`)"
        )


def _generate(mesh: Mesh, job: Job) -> None:
    args, tokenizer = job.args, load_tokenizer(job.args.model)
    model = from_pretrained(args.model, mesh, job.dtype, model_class=AutoModelForCausalLM, **job.config_changes)
    if args.adapter:
        from ..hf.lora import load_adapter

        model = load_adapter(model, args.adapter).merge_and_unload()
    cache = ShardedCache(model, job.capacity, dtype=job.kv_dtype)
    if args.load_cache:
        _reuse(cache, job)
    if args.seed is not None:
        torch.manual_seed(args.seed)
    sampling = {"temperature": args.temperature, "top_p": args.top_p, "top_k": 0} if args.temperature else {}

    ids, past = torch.tensor([job.ids], device=mesh.device), cache.get_seq_length()
    unread = len(job.ids) - past
    bar = tqdm(
        total=unread, desc="prefill", unit="tok", leave=False, disable=mesh.rank > 0 or unread <= cache.chunk_size
    )
    cache.on_prefill = bar.update
    stream = _Stream(tokenizer, bar, prints=mesh.rank == 0 and not args.json)
    with torch.inference_mode():
        if args.save_cache:  # now, since a sliding window could not be cropped back later
            if job.lasting > past:
                model(ids[:, past : job.lasting], past_key_values=cache, logits_to_keep=1)
            saving_started, held = time.perf_counter(), job.ids[: cache.get_seq_length()]
            notes = {"text": job.text, "token_ids": json.dumps(held), "config_changes": json.dumps(job.config_changes)}
            cache.save(args.save_cache, notes)
            stream.start += time.perf_counter() - saving_started
        out = model.generate(
            ids, attention_mask=torch.ones_like(ids), past_key_values=cache, max_new_tokens=args.max_new_tokens,
            do_sample=bool(sampling), num_beams=1, cache_implementation=None, streamer=stream, **sampling,
        )  # fmt: skip

    new, times = out[0, len(job.ids) :].tolist(), stream.times
    prefill, decode = unread / (times[0] - stream.start), (len(new) - 1) / (times[-1] - times[0]) if new[1:] else None
    if args.json and mesh.rank == 0:
        text = tokenizer.decode(new, skip_special_tokens=True)
        speeds = {"prefill_tokens_per_second": prefill, "decode_tokens_per_second": decode}
        print(
            json.dumps({"text": text, "token_ids": new, "prompt_tokens": len(job.ids), "reused_tokens": past} | speeds)
        )
    elif not args.json:
        _say(f"{unread} tokens read at {prefill:.0f}/s, {len(new)} written" + (f" at {decode:.1f}/s" if decode else ""))


def _reuse(cache: ShardedCache, job: Job) -> None:
    """Keep as much of the saved cache as this prompt starts with."""
    held = json.loads(cache.load(job.args.load_cache)["token_ids"])
    common = shared_length(held, job.ids[:-1])
    try:
        cache.crop(common - len(held))
    except ValueError:  # past a sliding window
        cache.reset()
    if cache.get_seq_length() < len(held) // 2:
        _say(f"warning: this prompt shares little with {job.args.load_cache}; was --raw the same when it was saved?")


def _say(message: str) -> None:
    if is_first_rank():
        print(message, file=sys.stderr)


class _Stream(TextStreamer):
    """Notes when each token arrives, and prints it."""

    def __init__(self, tokenizer: Any, bar: tqdm, prints: bool) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self.bar, self.prints, self.start = bar, prints, time.perf_counter()
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        if value.ndim == 1:  # the prompt has two dimensions
            self.times.append(time.perf_counter())
            self.bar.close()
            if self.prints:
                super().put(value)

    def end(self) -> None:
        if self.prints:
            super().end()
