"""`tp-attention generate --prompts`: a line for each completion, in the order of the prompts."""

import hashlib
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ...inference.generation_config import APPLIED
from ...inference.requests import Completion, Limits, Sampling
from ...parallel.communication.agreement import agree, raise_on_all_ranks
from ...parallel.communication.group import Group
from ...parallel.communication.mesh import Mesh
from ...parallel.saving.checksums import checksum
from ..data_sets.columns import OF_A_PROMPT, with_plain_names
from ..data_sets.sources import read
from ..job import fitting_dtypes, rope_changes
from ..models import checked_config, fetch_weights, files_of, generation_settings, tokenizer_for
from ..ranks import Layout, choose_layout, is_first_rank, is_launched, run_on_ranks, say
from .output_file import Origin, line_of, opened
from .replica import Call, Replica, Setup
from .texts import Prompter, StopStrings
from .workers import Workers

WINDOW_LINES, WINDOW_TOKENS = 4096, 1 << 24  # what is in memory at a time
_DECIDING = "n max_new_tokens temperature seed stop system raw dtype kv_dtype rope_scaling"


class _Row(NamedTuple):
    place: str
    fields: dict[str, Any]
    tokens: np.ndarray


def run(args: Namespace) -> int:
    if args.save_cache or args.load_cache:
        raise ValueError(
            "--save-cache and --load-cache are for one prompt; --prompts reads a shared document once anyway"
        )
    if not Path(args.prompts).is_file():
        raise FileNotFoundError(
            f"--prompts needs a file, which is read twice, and {args.prompts} is none"
        )
    if args.output and Path(args.output).exists() and Path(args.output).samefile(args.prompts):
        raise ValueError("--output is the file of --prompts")
    layout = choose_layout(args.tp, args.dp, args.device, args.timeout, args.cp)
    if is_launched() or layout.size == 1:
        return run_on_ranks(layout, _generate, args, layout)
    return _generate(None, args, layout)


def _generate(mesh: Mesh | None, args: Namespace, layout: Layout) -> int:
    """Without a `mesh`, this process is no rank, and starts them."""
    world, output = (mesh or Mesh()).world, None
    config, tokenizer = (
        checked_config(args.model, layout.tp),
        tokenizer_for(args.model, args.adapter),
    )
    stops = StopStrings(tokenizer, args.stop)
    limits = Limits(config.vocab_size, (), 0, False, generation_settings(args.model))
    settings = _settings(args, _sampling(args, limits))
    with ExitStack() as stack:
        with raise_on_all_ranks(world):
            if args.output and is_first_rank():
                output = stack.enter_context(opened(Path(args.output)))
        day = world.gather_objects(output.day if output else date.today())[0]
        prompter = Prompter(tokenizer, day, args.raw, args.system)
        with raise_on_all_ranks(world):
            digests, longest = _survey(
                _rows(args, prompter, limits), output.known.get("rows") if output else None
            )
        agree(world, "generate", {"the prompts": digests[max(digests)]})

        capacity = len(longest.tokens) + args.max_new_tokens
        changes = rope_changes(args, config, len(longest.tokens), capacity, {})
        try:
            dtype, kv_dtype = fitting_dtypes(args, config, layout, capacity)
        except ValueError as error:
            raise ValueError(f"{longest.place}: {error}") from None
        with raise_on_all_ranks(world):
            fetch_weights(args.model, args.adapter)
        origin = _origin(args, settings, digests, world) if args.output else None
        with raise_on_all_ranks(world):
            expected = (fields for _, fields, _ in _read(args.prompts) for _ in range(args.n))
            done = output.resume(origin, expected) if output and origin else 0
        done, total = world.gather_objects(done)[0], max(digests) * args.n
        start, tokens = time.monotonic(), 0
        if done < total:
            setup = Setup(args.model, args.adapter, dtype, kv_dtype, None, changes)
            ranks = stack.enter_context(
                closing(Workers(layout, setup) if mesh is None else Replica(mesh, setup))
            )
            ranks.limits.requests([longest.tokens], args.max_new_tokens, 1, 0, 0, longest.place)
            bar = tqdm(
                total=total, initial=done, unit="line", disable=not is_first_rank(), mininterval=1
            )
            write = output.write if output else _to_stdout if is_first_rank() else lambda _: None
            with bar:
                rows = _rows(args, prompter, limits, done // args.n)
                tokens = _complete(
                    ranks, args, rows, done % args.n, stops, write, bar, world.gather_objects
                )
    seconds = time.monotonic() - start
    if args.json and args.output and is_first_rank():
        print(
            json.dumps(
                {"lines": total, "kept_lines": done, "new_tokens": tokens, "seconds": seconds}
            )
        )
    say(
        f"{total - done} lines written in {seconds:.0f} s"
        + f", after the {done} that were there" * bool(done)
    )
    return 0


def _complete(
    ranks: Replica | Workers, args: Namespace, rows: Iterator[_Row], skipped: int, stops: StopStrings,
    write: Callable[[list[bytes]], None], bar: tqdm, gather: Callable[[int], list[int]],
) -> int:  # fmt: skip
    """Returns the number of new tokens. The first row has `skipped` of its lines already."""
    sampling, tokens = _sampling(args, ranks.limits), 0
    for window in _windows(rows, args.n):
        drawn = gather(int.from_bytes(os.urandom(8)))[0]
        requests = ranks.limits.requests(
            [row.tokens for row in window], args.max_new_tokens, args.n, args.seed, drawn
        )
        early: dict[int, Completion] = {}
        number = skipped
        for finished in ranks.run(Call(requests[skipped:], sampling, stops.strings)):
            early |= finished
            lines = []
            while completion := early.pop(number, None):
                completion.text = stops.text(completion.token_ids)
                lines.append(line_of(window[number // args.n].fields, completion))
                number, tokens = number + 1, tokens + len(completion.token_ids)
            write(lines)
            bar.update(len(finished))
        skipped = 0
    return tokens


def _read(path: str) -> Iterator[tuple[str, dict[str, Any], Any]]:
    """Each row's place, its other fields, and its prompt."""
    for place, given in read(str(Path(path).absolute()), may_be_document=False):
        try:
            row = with_plain_names(given, OF_A_PROMPT) if isinstance(given, dict) else {}
            prompt = _prompt_in(row)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        yield (
            place,
            {name: value for name, value in row.items() if name not in ("prompt", "messages")},
            prompt,
        )


def _prompt_in(row: dict[str, Any]) -> str | list:
    names = [name for name in ("prompt", "messages") if row.get(name) is not None]
    names = [name for name in names if row[name] != ""] or names[:1]  # a table's empty cell
    if len(names) != 1:
        found = "both" if names else ", ".join(map(repr, list(row)[:8]))
        raise ValueError(f'a row needs "prompt" or "messages"; this one has {found or "neither"}')
    if not isinstance(prompt := row[names[0]], list if names == ["messages"] else str | list):
        raise ValueError(
            f'"{names[0]}" must be {"a list" if names == ["messages"] else "a string"}'
        )
    return prompt


def _rows(args: Namespace, prompter: Prompter, limits: Limits, first: int = 0) -> Iterator[_Row]:
    for place, fields, prompt in islice(_read(args.prompts), first, None):
        try:
            tokens = limits.tokens(prompter.ids(prompt, fields), "the prompt")
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        yield _Row(place, fields, tokens)


def _survey(rows: Iterator[_Row], known: int | None) -> tuple[dict[int, str], _Row]:
    """The digests of all rows and of the first `known`, by their number; and the longest row."""
    digest, digests, longest, count = hashlib.sha256(), {}, None, 0
    for count, row in enumerate(rows, 1):
        digest.update(np.append(row.tokens, -1).tobytes())
        longest = row if longest is None or len(row.tokens) > len(longest.tokens) else longest
        if count == known:
            digests[count] = digest.hexdigest()
    if longest is None:
        raise ValueError("the file of --prompts has no rows")
    return digests | {count: digest.hexdigest()}, longest


def _windows(rows: Iterator[_Row], n: int) -> Iterator[list[_Row]]:
    window, tokens = [], 0
    for row in rows:
        window.append(row)
        if (tokens := tokens + len(row.tokens)) >= WINDOW_TOKENS or len(window) * n >= WINDOW_LINES:
            yield window
            window, tokens = [], 0
    if window:
        yield window


def _sampling(args: Namespace, limits: Limits) -> Sampling:
    return limits.sampling(args.temperature, args.top_p, args.top_k, args.repetition_penalty, None)


def _settings(args: Namespace, sampling: Sampling) -> dict[str, Any]:
    """What decides the lines, as JSON gives it back. The layout does not."""
    settings = {name: getattr(args, name) for name in _DECIDING.split()}
    settings |= {name: getattr(sampling, name) for name in APPLIED}
    return json.loads(
        json.dumps({f"--{name.replace('_', '-')}": value for name, value in settings.items()})
    )


def _origin(
    args: Namespace, settings: dict[str, Any], digests: dict[int, str], world: Group
) -> Origin:
    """The ranks share the reading of the model's files."""
    with raise_on_all_ranks(world):
        files = files_of(args.model, args.adapter)
        own = {
            index: checksum(file)
            for index, file in enumerate(files)
            if index % world.size == world.rank
        }
    checksums = sorted(item for each in world.gather_objects(own) for item in each.items())
    names = {
        flag: str(Path(given).resolve()) if given and Path(given).exists() else given
        for flag, given in (("--model", args.model), ("--adapter", args.adapter))
    }
    return Origin(
        settings, digests, hashlib.sha256(repr(checksums).encode()).hexdigest(), files, names
    )


def _to_stdout(lines: list[bytes]) -> None:
    sys.stdout.buffer.write(b"".join(lines))
    sys.stdout.buffer.flush()
