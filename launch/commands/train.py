"""`tp-attention train`: check everything, pack the data, and run the loop on every rank."""

import json
import signal
import sys
from argparse import Namespace
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from ...optional import require
from ...parallel.communication.agreement import agree, raise_on_all_ranks
from ...parallel.communication.mesh import Mesh
from ...parallel.saving.files import drafting
from ...zero.config import read_config
from ..data_sets.corpus import Corpus
from ..models import fetch_weights
from ..planning.footprint import Footprint
from ..ranks import Layout, choose_layout, run_on_ranks, say
from ..training.deepspeed_config import deepspeed_config, learning_rate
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

_PATHS = (
    "model",
    "tokenizer",
    "data",
    "eval_data",
    "output",
    "deepspeed",
    "given",
)  # hosts may spell them differently


def run(args: Namespace) -> int:
    settings = read_settings(args.config, args.overrides)
    layout = choose_layout(
        args.tp or settings.tp,
        args.dp or settings.dp,
        args.device,
        args.timeout,
        args.cp or settings.cp,
    )
    return run_on_ranks(layout, work, settings, prepare(settings, layout), args.json)


def prepare(settings: Settings, layout: Layout) -> list[Path]:
    """Refuse what cannot run, and return the packed training and evaluation data."""
    if settings.batch_size % (settings.micro_batch_size * layout.dp):
        raise ValueError(
            f"batch_size={settings.batch_size} is no multiple of micro_batch_size={settings.micro_batch_size} "
            f"on each of dp={layout.dp} replicas"
        )
    for name in settings.trackers:
        require(name)
    config, dtype = config_for(settings, layout.tp), dtype_for(settings)
    Footprint(config, layout.tp, dtype, dtype).check_fits(layout)
    if settings.lora is not None:
        outline(settings, config, layout.tp)
    tokenizer = tokenizer_for(settings)
    if (
        len(tokenizer) > config.vocab_size + 1
    ):  # Gemma 3's has one token for images that its text models lack
        raise ValueError(
            f"the tokenizer has {len(tokenizer)} tokens, and the model's vocab_size is {config.vocab_size}"
        )
    packed = corpora(settings, tokenizer, config.vocab_size)
    settings.fit_to(len(packed[0]))
    if settings.deepspeed:
        deepspeed_config(settings, layout.dp, config.hidden_size)
        settings.learning_rate = learning_rate(settings)
    if not settings.from_scratch:
        fetch_weights(settings.model)
    return [corpus.path for corpus in packed]


def work(mesh: Mesh, settings: Settings, packed: list[Path], as_json: bool = False) -> int:
    with ExitStack() as stack:
        with raise_on_all_ranks(mesh.world):
            if mesh.rank == 0:
                stack.enter_context(RunFolder(settings.output).locked())
        return _work(
            mesh, settings, [Corpus(path, settings.sequence_length) for path in packed], as_json
        )


def _work(mesh: Mesh, settings: Settings, packed: list[Corpus], as_json: bool) -> int:
    (corpus, *held_out), folder = packed, RunFolder(settings.output)
    facts = {key: value for key, value in vars(settings).items() if key not in _PATHS}
    facts |= {"data": corpus.checksum, "eval_data": [each.checksum for each in held_out]}
    agree(
        mesh.world,
        "train",
        facts | {"deepspeed": settings.deepspeed and read_config(settings.deepspeed)},
    )
    with redirect_stdout(sys.stderr):  # DeepSpeed talks there
        model, identity = build_model(settings, mesh)
        agree(mesh.world, "train", {f"the model's {key}": value for key, value in identity.items()})
        progress = find_progress(mesh, settings, corpus, identity)
        result = train(model, mesh, settings, corpus, held_out[0] if held_out else None, progress)
    if result["step"] < settings.steps:
        say(f"saved at step {result['step']} on SIGTERM; the same command goes on from there")
        return 128 + signal.SIGTERM
    stop_at_endings(model, progress)
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0:
            tokenizer = tokenizer_for(
                settings
            )  # first, since it may come from an earlier run's final/
            folder.claim_final(progress["id"])
            with drafting(folder.final) as draft:
                save_text_files(model, tokenizer, draft)
    model.save_pretrained(folder.final)
    if mesh.rank == 0:
        print(json.dumps(result | {"folder": str(folder.final)}) if as_json else folder.final)
    return 0
