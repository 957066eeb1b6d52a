"""`tp-attention train`: check everything, pack the data, and run the loop on every rank."""

import json
import signal
import sys
from argparse import Namespace
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ...optional import require
from ...parallel.communication.agreement import agree, raise_on_all_ranks
from ...parallel.communication.mesh import Mesh
from ...parallel.saving.files import drafting
from ...zero.config import read_config
from ...zero.filling import learning_rate_in
from ..data_sets.corpus import Corpus
from ..models import fetch_weights
from ..planning.footprint import Footprint
from ..ranks import Layout, choose_layout, run_on_ranks, say
from ..training.deepspeed_config import deepspeed_config
from ..training.loop import train
from ..training.model import (
    build_model,
    config_for,
    dtype_for,
    outline,
    save_text_files,
    stop_at_endings,
    tokenizer_for,
)
from ..training.resume import find_progress
from ..training.run_folder import RunFolder
from ..training.settings import Settings, read_settings
from .data import corpora

# Hosts may spell these settings differently, so the ranks compare what they lead to instead.
_NOT_COMPARED = ("model", "tokenizer", "data", "eval_data", "output", "deepspeed", "given")


def run(args: Namespace) -> int:
    settings = read_settings(args.config, args.overrides)
    layout = choose_layout(
        tp=args.tp or settings.tp,
        dp=args.dp or settings.dp,
        cp=args.cp or settings.cp,
        device=args.device,
        timeout=args.timeout,
    )
    token_files = prepare(settings, layout)
    return run_on_ranks(layout, work, settings, token_files, args.json)


def prepare(settings: Settings, layout: Layout) -> list[Path]:
    """Do what needs no ranks: refuse what cannot run, pack the data and complete `settings`.

    Returns:
        The token file of the training data, and that of the evaluation data if there is any.
    """
    if settings.batch_size % (settings.micro_batch_size * layout.dp):
        raise ValueError(
            f"batch_size={settings.batch_size} is no multiple of "
            f"micro_batch_size={settings.micro_batch_size} on each of dp={layout.dp} replicas"
        )
    for tracker in settings.trackers:
        require(tracker)
    config = config_for(settings, layout.tp)
    dtype = dtype_for(settings)
    Footprint(config, layout.tp, dtype, dtype).check_fits(layout)
    if settings.lora is not None:
        outline(settings, config, layout.tp)  # which checks the adapter's settings

    tokenizer = tokenizer_for(settings)
    # Gemma 3's tokenizer has one token for images that its text models lack.
    if len(tokenizer) > config.vocab_size + 1:
        raise ValueError(
            f"the tokenizer has {len(tokenizer)} tokens, "
            f"and the model's vocab_size is {config.vocab_size}"
        )
    packed = corpora(settings, tokenizer, config.vocab_size)
    settings.fit_to(len(packed[0]))

    if settings.deepspeed:
        filled = deepspeed_config(settings, layout.dp, config.hidden_size)
        rate = learning_rate_in(filled)
        if rate is not None and "learning_rate" not in settings.given:
            settings.learning_rate = rate
    if not settings.from_scratch:
        fetch_weights(settings.model)
    return [corpus.path for corpus in packed]


def work(mesh: Mesh, settings: Settings, token_files: list[Path], as_json: bool = False) -> int:
    """Train on one rank, while the first rank holds the folder's lock. Return the exit status."""
    with ExitStack() as stack:
        with raise_on_all_ranks(mesh.world):
            if mesh.rank == 0:
                stack.enter_context(RunFolder(settings.output).locked())
        packed = [Corpus(path, settings.sequence_length) for path in token_files]
        return _train_and_save(mesh, settings, packed, as_json)


def _train_and_save(mesh: Mesh, settings: Settings, packed: list[Corpus], as_json: bool) -> int:
    _compare_settings(mesh, settings, packed)
    corpus = packed[0]
    held_out = packed[1] if len(packed) > 1 else None
    with redirect_stdout(sys.stderr):  # DeepSpeed talks there
        model, identity = build_model(settings, mesh)
        agree(mesh.world, "train", {f"the model's {key}": value for key, value in identity.items()})
        progress = find_progress(mesh, settings, corpus, identity)
        result = train(model, mesh, settings, corpus=corpus, held_out=held_out, progress=progress)
    if result["step"] < settings.steps:
        say(f"saved at step {result['step']} on SIGTERM; the same command goes on from there")
        return 128 + signal.SIGTERM

    final = _save_final(model, mesh, settings, progress)
    if mesh.rank == 0:
        print(json.dumps(result | {"folder": str(final)}) if as_json else final)
    return 0


def _compare_settings(mesh: Mesh, settings: Settings, packed: list[Corpus]) -> None:
    """Raise on every rank unless all have the same settings and data."""
    corpus, *held_out = packed
    compared = {key: value for key, value in vars(settings).items() if key not in _NOT_COMPARED}
    compared["data"] = corpus.checksum
    compared["eval_data"] = [each.checksum for each in held_out]
    compared["deepspeed"] = read_config(settings.deepspeed) if settings.deepspeed else None
    agree(mesh.world, "train", compared)


def _save_final(
    model: PreTrainedModel, mesh: Mesh, settings: Settings, progress: dict[str, Any]
) -> Path:
    """Write the trained model and its tokenizer to `final/`, and return that folder."""
    folder = RunFolder(settings.output)
    stop_at_endings(model, progress)
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0:
            # Load it first, since it may come from an earlier run's final/.
            tokenizer = tokenizer_for(settings)
            folder.claim_final(progress["id"])
            with drafting(folder.final) as draft:
                save_text_files(model, tokenizer, draft)
    model.save_pretrained(folder.final)
    return folder.final
