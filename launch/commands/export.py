"""`tp-attention export`: a stopped run's last checkpoint as a transformers folder, in one process and without a GPU."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from ...hf.weights.hub import TEXT_FILES, fetch
from ...hf.weights.loading import read_generation_config
from ...inference.identity import difference, settings_of
from ...parallel.communication.group import Group
from ...parallel.saving.checkpoint import checked_manifest
from ...parallel.saving.files import DRAFT, drafting
from ...parallel.saving.pieces import TensorBox, read_index, read_pieces, tensors_in
from ...parallel.sharding.inventory import Entry, entries
from ...parallel.sharding.model_state import Access, state_of
from ...zero.checkpoint import latest_tag
from ...zero.stored import StoredEngine
from ..training.model import config_for, outline, save_text_files, stop_at_endings, tokenizer_for
from ..training.run_folder import RunFolder
from ..training.settings import Settings, read_settings

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@dataclass
class _Stored(Access):
    """Stands in for the weights of a model on the meta device, so that only one output file is ever in memory."""

    folder: Path
    names: dict[int, Entry]
    whole: Callable[[Entry], Tensor]

    def read(self, tensor: Tensor) -> Tensor:
        entry = self.names[id(tensor)]
        try:
            value = self.whole(entry)
        except KeyError:
            raise ValueError(
                f"{self.folder} is another model's checkpoint: it lacks {entry.name}"
            ) from None
        if value.shape != entry.shape:
            raise ValueError(
                f"{entry.name} has shape {tuple(value.shape)} in {self.folder}, not {entry.shape}"
            )
        return value.to(tensor.dtype)


def run(args: Namespace) -> int:
    folder, output = RunFolder(args.run), Path(args.output)
    if output.exists() and any(path.name != DRAFT for path in output.iterdir()):
        raise FileExistsError(f"{output} is not empty; export into a new folder")
    if not folder.checkpoint.is_dir():
        raise FileNotFoundError(
            f"{folder.path} is no output of `tp-attention train`: it has no checkpoint/"
        )
    with (
        folder.locked() if os.access(folder.path, os.W_OK) else nullcontext(),
        redirect_stdout(sys.stderr),
    ):
        if (progress := folder.progress()) is None:
            raise FileNotFoundError(f"{folder.checkpoint} holds no complete checkpoint")
        _export(folder.checkpoint, progress, _settings(args, progress), output)
    print(json.dumps({"step": progress["step"], "folder": str(output)}) if args.json else output)
    return 0


def _settings(args: Namespace, progress: dict[str, Any]) -> Settings:
    if args.config:
        return read_settings(args.config[0], args.config[1:])
    if "settings" not in progress:
        raise ValueError(
            f"{args.run} does not record its settings; add --config with its YAML file and any key=value"
        )
    known = {each.name for each in fields(Settings)}
    return Settings(**{key: value for key, value in progress["settings"].items() if key in known})


def _export(checkpoint: Path, progress: dict[str, Any], settings: Settings, output: Path) -> None:
    config, known = config_for(settings, 1), progress["run"]["model"]
    config.name_or_path = settings.model
    if tag := latest_tag(checkpoint):
        engine = StoredEngine(checkpoint / tag)
        has_head = not engine.are_tied(_HEAD, _EMBEDDING)
    else:
        shards = checkpoint / checked_manifest(checkpoint, Group())["shards"]
        stored = tensors_in(read_index(shards))
        has_head = f"model/{_HEAD}" in stored
    # Loading unties a head that differs from the embedding, whatever the config says.
    if isinstance(known, dict):
        config.tie_word_embeddings = known.get("tie_word_embeddings", config.tie_word_embeddings)
    elif has_head and settings.lora is None:
        config.tie_word_embeddings = False

    model = outline(settings, config, 1)
    if isinstance(known, dict) and (reason := difference(known, settings_of(model))):
        raise ValueError(f"{settings.model} is not the model that this run began with: {reason}")
    if not settings.from_scratch:
        model.generation_config = read_generation_config(
            fetch(settings.model, TEXT_FILES), settings.model_config
        )
    stop_at_endings(model, progress)

    if tag:
        whole = partial(
            _joined, engine, {e.name: e for e in entries(outline(settings, config, engine.tp_size))}
        )
    else:
        whole = partial(_read, shards, stored)
    names = {id(entry.tensor): entry for entry in entries(model, ties=False)}
    state_of(model).engine_access = _Stored(checkpoint, names, whole)
    with drafting(output) as draft:
        save_text_files(model, tokenizer_for(settings), draft)
        model.save_pretrained(draft)


def _joined(engine: StoredEngine, as_cut: dict[str, Entry], entry: Entry) -> Tensor:
    return engine.whole(as_cut[entry.name])


def _read(shards: Path, stored: dict[str, TensorStorageMetadata], entry: Entry) -> Tensor:
    key = f"model/{entry.name}"
    value = torch.empty(stored[key].size, dtype=stored[key].properties.dtype)
    read_pieces({key: TensorBox.all_of(value)}, shards)
    return value
