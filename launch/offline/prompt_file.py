"""`tp-attention generate --prompts`: a line for each completion, in the order of the prompts."""

import hashlib
import json
import secrets
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import date
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...inference.generation_config import APPLIED
from ...inference.limits import Limits
from ...inference.requests import Completion, Request, Sampling
from ...parallel.communication.agreement import agree, raise_on_all_ranks
from ...parallel.communication.group import Group
from ...parallel.communication.mesh import Mesh
from ...parallel.saving.checksums import checksum
from ..job import fitting_dtypes, rope_changes
from ..models import checked_config, fetch_weights, files_of, generation_settings, tokenizer_for
from ..ranks import Layout, choose_layout, is_first_rank, is_launched, run_on_ranks, say
from .output_file import Origin, OutputFile, line_of, open_output
from .prompt_rows import PromptRows, Row, Survey
from .replica import Call, Replica, Setup
from .texts import Prompter, StopStrings
from .workers import Workers

# The rows are run in batches, and only one batch is in memory at a time.
BATCH_LINES = 4096
BATCH_TOKENS = 1 << 24

# The flags that decide the lines, besides the sampler's settings. The layout does not.
_DECIDING_FLAGS = (
    "n",
    "max_new_tokens",
    "temperature",
    "seed",
    "stop",
    "system",
    "raw",
    "dtype",
    "kv_dtype",
    "rope_scaling",
)


def run(args: Namespace) -> int:
    """Run the subcommand for a file of prompts, and return its exit status."""
    if args.save_cache or args.load_cache:
        raise ValueError(
            "--save-cache and --load-cache are for one prompt; --prompts reads a shared document "
            "once anyway"
        )
    if not Path(args.prompts).is_file():
        raise FileNotFoundError(
            f"--prompts needs a file, which is read twice, and {args.prompts} is none"
        )
    if args.output and Path(args.output).exists() and Path(args.output).samefile(args.prompts):
        raise ValueError("--output is the file of --prompts")

    layout = choose_layout(
        tp=args.tp, dp=args.dp, device=args.device, timeout=args.timeout, cp=args.cp
    )
    if is_launched() or layout.size == 1:
        return run_on_ranks(layout, _generate, args, layout)
    return _generate(None, args, layout)


def _generate(mesh: Mesh | None, args: Namespace, layout: Layout) -> int:
    _FileJob(mesh, args, layout).run()
    return 0


class _FileJob:
    """One run of the command. Everything that can be checked is, before the model loads.

    With a `mesh`, this process is one of the ranks, and all of them run the job together. Without
    one it is no rank, and starts them as `Workers`.
    """

    def __init__(self, mesh: Mesh | None, args: Namespace, layout: Layout) -> None:
        self._mesh = mesh
        self._args = args
        self._layout = layout
        self._world = (mesh or Mesh()).world
        self._config = checked_config(args.model, layout.tp)
        self._tokenizer = tokenizer_for(args.model, args.adapter)
        self._stops = StopStrings(self._tokenizer, args.stop)
        # These serve to check tokens and settings. What fits is known once the model is loaded.
        self._early_limits = Limits(
            vocab_size=self._config.vocab_size,
            max_tokens=0,
            generation_settings=generation_settings(args.model),
        )
        self._settings = _deciding_settings(args, _sampling(args, self._early_limits))
        self._output: OutputFile | None = None  # only the first rank has it
        self._new_tokens = 0

    def run(self) -> None:
        with ExitStack() as stack:
            with raise_on_all_ranks(self._world):
                if self._args.output and is_first_rank():
                    self._output = stack.enter_context(open_output(Path(self._args.output)))
            rows = self._prompt_rows()
            survey = self._survey(rows)
            setup = self._checked_setup(survey.longest)
            kept_lines = self._resume(rows, survey)
            total_lines = survey.num_rows * self._args.n

            start = time.monotonic()
            if kept_lines < total_lines:
                ranks = stack.enter_context(closing(self._load_model(setup)))
                self._check_fits(survey.longest, ranks.limits)
                self._write_lines(ranks, rows, kept_lines, total_lines)
        self._report(total_lines, kept_lines, seconds=time.monotonic() - start)

    def _prompt_rows(self) -> PromptRows:
        """A job that is resumed keeps the day of its first run, which a chat template may print."""
        own_day = self._output.day if self._output else date.today()
        day = self._world.gather_objects(own_day)[0]
        prompter = Prompter(self._tokenizer, day, self._args.raw, self._args.system)
        return PromptRows(self._args.prompts, prompter, self._early_limits)

    def _survey(self, rows: PromptRows) -> Survey:
        earlier_rows = self._output.recorded_rows if self._output else None
        with raise_on_all_ranks(self._world):
            survey = rows.survey(earlier_rows)
        agree(self._world, "generate", {"the prompts": survey.digests[survey.num_rows]})
        return survey

    def _checked_setup(self, longest: Row) -> Setup:
        """Decide how to load the model, so that the longest row fits, and fetch its weights."""
        args = self._args
        capacity = len(longest.tokens) + args.max_new_tokens
        config_changes = rope_changes(
            args, self._config, length=len(longest.tokens), capacity=capacity, changes={}
        )
        try:
            dtype, kv_dtype = fitting_dtypes(args, self._config, self._layout, capacity)
        except ValueError as error:
            raise ValueError(f"{longest.place}: {error}") from None
        with raise_on_all_ranks(self._world):
            fetch_weights(args.model, args.adapter)
        return Setup(
            model=args.model,
            adapter=args.adapter,
            dtype=dtype,
            kv_dtype=kv_dtype,
            config_changes=config_changes,
        )

    def _resume(self, rows: PromptRows, survey: Survey) -> int:
        """Return how many lines the output has already, from an earlier run of the same work."""
        args = self._args
        if not args.output:
            return 0
        with raise_on_all_ranks(self._world):
            files = files_of(args.model, args.adapter)
        origin = Origin(
            settings=self._settings,
            prompt_digests=survey.digests,
            model_checksum=_checksum_of_files(files, self._world),
            model_files=files,
            model_names={"--model": _resolved(args.model), "--adapter": _resolved(args.adapter)},
        )
        kept_lines = 0
        with raise_on_all_ranks(self._world):
            if self._output:
                kept_lines = self._output.resume(origin, rows.fields_by_line(args.n))
        return self._world.gather_objects(kept_lines)[0]

    def _load_model(self, setup: Setup) -> Replica | Workers:
        if self._mesh is None:
            return Workers(self._layout, setup)
        return Replica(self._mesh, setup)

    def _check_fits(self, longest: Row, limits: Limits) -> None:
        limits.check_fits(Request(0, longest.tokens, self._args.max_new_tokens), longest.place)

    def _write_lines(
        self, ranks: Replica | Workers, rows: PromptRows, kept_lines: int, total_lines: int
    ) -> None:
        """Generate and write all the lines after the kept ones."""
        first_row, skipped_lines = divmod(kept_lines, self._args.n)
        bar = tqdm(
            total=total_lines,
            initial=kept_lines,
            unit="line",
            disable=not is_first_rank(),
            mininterval=1,
        )
        with bar:
            for batch in _batches(rows.tokenized(first_row), self._args.n):
                self._write_batch(ranks, batch, skipped_lines, bar)
                skipped_lines = 0

    def _write_batch(
        self, ranks: Replica | Workers, batch: list[Row], skipped_lines: int, bar: tqdm
    ) -> None:
        """Write the batch's lines in order, but for the first `skipped_lines`, which are there."""
        args = self._args
        drawn = self._world.gather_objects(secrets.randbits(64))[0]
        prompts = [row.tokens for row in batch]
        requests = ranks.limits.requests(
            prompts, args.max_new_tokens, n=args.n, seed=args.seed, drawn=drawn
        )
        call = Call(requests[skipped_lines:], _sampling(args, ranks.limits), self._stops.strings)

        unwritten: dict[int, Completion] = {}  # those that have finished before their turn
        next_number = skipped_lines
        for finished in ranks.run(call):
            unwritten.update(finished)
            lines = []
            while next_number in unwritten:
                completion = unwritten.pop(next_number)
                completion.text = self._stops.text(completion.token_ids)
                lines.append(line_of(batch[next_number // args.n].fields, completion))
                self._new_tokens += len(completion.token_ids)
                next_number += 1
            self._write(lines)
            bar.update(len(finished))

    def _write(self, lines: list[bytes]) -> None:
        if self._output:
            self._output.write(lines)
        elif is_first_rank():
            sys.stdout.buffer.write(b"".join(lines))
            sys.stdout.buffer.flush()

    def _report(self, total_lines: int, kept_lines: int, seconds: float) -> None:
        if self._args.json and self._args.output and is_first_rank():
            report = {
                "lines": total_lines,
                "kept_lines": kept_lines,
                "new_tokens": self._new_tokens,
                "seconds": seconds,
            }
            print(json.dumps(report))
        summary = f"{total_lines - kept_lines} lines written in {seconds:.0f} s"
        if kept_lines:
            summary += f", after the {kept_lines} that were there"
        say(summary)


def _batches(rows: Iterator[Row], lines_per_row: int) -> Iterator[list[Row]]:
    batch = []
    tokens = 0
    for row in rows:
        batch.append(row)
        tokens += len(row.tokens)
        if tokens >= BATCH_TOKENS or len(batch) * lines_per_row >= BATCH_LINES:
            yield batch
            batch = []
            tokens = 0
    if batch:
        yield batch


def _sampling(args: Namespace, limits: Limits) -> Sampling:
    return limits.sampling(
        args.temperature,
        top_p=args.top_p,
        top_k=args.top_k,
        repetition_penalty=args.repetition_penalty,
    )


def _deciding_settings(args: Namespace, sampling: Sampling) -> dict[str, Any]:
    """Return the settings that decide the lines, by their flags, as a record gives them back."""
    settings = {name: getattr(args, name) for name in _DECIDING_FLAGS}
    settings |= {name: getattr(sampling, name) for name in APPLIED}
    by_flag = {"--" + name.replace("_", "-"): value for name, value in settings.items()}
    return json.loads(json.dumps(by_flag))  # JSON turns tuples into lists


def _checksum_of_files(files: list[Path], world: Group) -> str:
    """Return one checksum of all files. The ranks share the reading, so all must call it."""
    with raise_on_all_ranks(world):
        own_indices = range(world.rank, len(files), world.size)
        own_checksums = {index: checksum(files[index]) for index in own_indices}
    checksums = {}
    for of_one_rank in world.gather_objects(own_checksums):
        checksums.update(of_one_rank)
    return hashlib.sha256(repr(sorted(checksums.items())).encode()).hexdigest()


def _resolved(name_or_folder: str | None) -> str | None:
    """Make a folder's path absolute. A name on the Hub stays as it is."""
    if name_or_folder and Path(name_or_folder).exists():
        return str(Path(name_or_folder).resolve())
    return name_or_folder
