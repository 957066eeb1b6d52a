"""`tp-attention data`: pack a run's data as `train` does, count it, and show what is learned."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from datetime import date
from itertools import groupby
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ..data_sets.corpus import Corpus, pack
from ..data_sets.packing import Recipe
from ..ranks import say
from ..training.model import config_for, tokenizer_for
from ..training.run_folder import RunFolder
from ..training.settings import Settings, read_settings


def run(args: Namespace) -> int:
    settings = read_settings(args.config, args.overrides, needs_steps=False)
    tokenizer = tokenizer_for(settings)
    corpus = corpora(settings, tokenizer, config_for(settings, 1).vocab_size)[0]
    batch, found = (
        corpus.batch(list(range(min(args.rows, len(corpus))))),
        corpus.counts(settings.batch_size),
    )
    preview = [
        {key: batch[key][row].tolist() for key in ("input_ids", "labels")}
        for row in range(len(batch["labels"]))
    ]
    if args.json:
        print(json.dumps(found | {"preview": preview}))
        return 0
    for number, (row, positions) in enumerate(
        zip(preview, batch["position_ids"].tolist(), strict=True), 1
    ):
        print(f"--- row {number} ---\n{_marked(tokenizer, row, positions)}\n")
    print(f"What is learned stands between ⟦ and ⟧.\n{corpus.summary(settings.batch_size)}")
    return 0


def corpora(
    settings: Settings, tokenizer: PreTrainedTokenizerBase, vocabulary: int
) -> list[Corpus]:
    """The training data, and the evaluation data if there is any. Says what packing had to warn of."""
    with redirect_stdout(sys.stderr):  # DeepSpeed talks there
        progress = RunFolder(settings.output).progress() or {}
    day, resumed = progress.get("chats", {}).get("day"), progress.get("run", {}).get("data")
    recipe = Recipe(
        tokenizer,
        settings.sequence_length,
        settings.control_tokens,
        day and date.fromisoformat(day),
    )
    found = []
    for key, sources in (("data", settings.data), ("eval_data", settings.eval_data or [])):
        if sources:
            found.append(
                Corpus(pack(sources, recipe, Path(settings.output, "data"), resumed), recipe.length)
            )
            if (largest := found[-1].notes["largest_id"]) >= vocabulary:
                raise ValueError(
                    f"{key} has the token {largest}, and the model's vocab_size is {vocabulary}"
                )
            for warning in found[-1].notes["warnings"]:
                say(f"warning: in {key}, {warning}")
    return found


def _marked(
    tokenizer: PreTrainedTokenizerBase, row: dict[str, list[int]], positions: list[int]
) -> str:
    """The row's documents, with a line between them."""
    starts, shown = [place for place, position in enumerate(positions) if not position], []
    for start, stop in zip(starts, [*starts[1:], len(positions)], strict=True):
        ids, labels, text, at = row["input_ids"][start:stop], row["labels"][start:stop], "", 0
        for is_learned, run in groupby(label != -100 for label in labels):
            before, at = max(0, at - 1), at + len(list(run))
            # With the token before it, or SentencePiece would drop a leading space.
            piece = tokenizer.decode(ids[before:at]).removeprefix(
                tokenizer.decode(ids[before : before + 1]) if text else ""
            )
            text += f"⟦{piece}⟧" if is_learned else piece
        shown.append(
            text if any(ids) or set(labels) != {-100} else f"({len(ids)} tokens of padding)"
        )
    return "\n···\n".join(shown)
