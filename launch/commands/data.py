"""`tp-attention data`: pack a run's data as `train` does, count it, and show what is learned."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from datetime import date
from itertools import groupby, pairwise
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ..data_sets.corpus import Corpus, pack
from ..data_sets.packing import Recipe
from ..data_sets.rows import IGNORED
from ..ranks import say
from ..training.model import config_for, tokenizer_for
from ..training.run_folder import RunFolder
from ..training.settings import Settings, read_settings


def run(args: Namespace) -> int:
    settings = read_settings(args.config, args.overrides, needs_steps=False)
    tokenizer = tokenizer_for(settings)
    corpus = corpora(settings, tokenizer, config_for(settings, 1).vocab_size)[0]
    shown = list(range(min(args.rows, len(corpus))))
    batch = {key: tensor.tolist() for key, tensor in corpus.batch(shown).items()}

    if args.json:
        preview = [
            {"input_ids": batch["input_ids"][row], "labels": batch["labels"][row]} for row in shown
        ]
        print(json.dumps(corpus.counts(settings.batch_size) | {"preview": preview}))
        return 0
    for row in shown:
        text = _show_row(
            tokenizer, batch["input_ids"][row], batch["labels"][row], batch["position_ids"][row]
        )
        print(f"--- row {row + 1} ---\n{text}\n")
    print("What is learned stands between ⟦ and ⟧.")
    print(corpus.summary(settings.batch_size))
    return 0


def corpora(
    settings: Settings, tokenizer: PreTrainedTokenizerBase, vocabulary: int
) -> list[Corpus]:
    """Pack the training data, and the evaluation data if there is any, and print the warnings."""
    with redirect_stdout(sys.stderr):  # DeepSpeed talks on stdout
        progress = RunFolder(settings.output).progress() or {}
    # A run that resumes keeps the day and the tokens that it began with.
    day = progress.get("chats", {}).get("day")
    checksum_so_far = progress.get("run", {}).get("data")
    recipe = Recipe(
        tokenizer=tokenizer,
        length=settings.sequence_length,
        control_tokens=settings.control_tokens,
        day=date.fromisoformat(day) if day else None,
    )

    packed = []
    for key, sources in (("data", settings.data), ("eval_data", settings.eval_data)):
        if not sources:
            continue
        path = pack(sources, recipe, Path(settings.output, "data"), checksum_so_far)
        corpus = Corpus(path, recipe.length)
        largest_id = corpus.notes["largest_id"]
        if largest_id >= vocabulary:
            raise ValueError(
                f"{key} has the token {largest_id}, and the model's vocab_size is {vocabulary}"
            )
        for warning in corpus.notes["warnings"]:
            say(f"warning: in {key}, {warning}")
        packed.append(corpus)
    return packed


def _show_row(
    tokenizer: PreTrainedTokenizerBase, ids: list[int], labels: list[int], positions: list[int]
) -> str:
    """Return the row's documents as text, with a line between them."""
    starts = [index for index, position in enumerate(positions) if position == 0]
    documents = [
        _show_document(tokenizer, ids[start:stop], labels[start:stop])
        for start, stop in pairwise([*starts, len(ids)])
    ]
    return "\n···\n".join(documents)


def _show_document(tokenizer: PreTrainedTokenizerBase, ids: list[int], labels: list[int]) -> str:
    """Return the text, with brackets around each run of learned tokens."""
    if not any(ids) and set(labels) == {IGNORED}:
        return f"({len(ids)} tokens of padding)"
    text = ""
    start = 0
    for is_learned, group in groupby(label != IGNORED for label in labels):
        stop = start + len(list(group))
        # Decode with the token before the run, or SentencePiece would drop a leading space.
        before = ids[max(0, start - 1) : start]
        piece = tokenizer.decode(before + ids[start:stop]).removeprefix(tokenizer.decode(before))
        text += f"⟦{piece}⟧" if is_learned else piece
        start = stop
    return text
