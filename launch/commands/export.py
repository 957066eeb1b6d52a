"""`tp-attention export`: turn a stopped run's last checkpoint into a transformers folder.

It runs as one process, and needs no GPU.
"""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig

from ...hf.weights.configs import read_generation_config
from ...hf.weights.hub import TEXT_FILES, fetch
from ...inference.identity import difference, settings_of
from ...parallel.communication.group import Group
from ...parallel.saving.boxes import TensorBox, read_boxes, read_index, tensors_in
from ...parallel.saving.checkpoint import checked_manifest
from ...parallel.saving.files import DRAFT, drafting
from ...parallel.sharding.inventory import Entry, entries
from ...parallel.sharding.model_state import Access, state_of
from ...zero.checkpoint import latest_tag
from ...zero.stored import StoredEngine
from ..training.model import config_for, outline, save_text_files, stop_at_endings, tokenizer_for
from ..training.run_folder import RunFolder
from ..training.settings import Settings, read_settings

_HEAD = "lm_head.weight"
_EMBEDDING = "model.embed_tokens.weight"

ReadWhole = Callable[[str], Tensor]  # returns a whole weight by its name, or raises KeyError


def run(args: Namespace) -> int:
    folder = RunFolder(args.run)
    output = Path(args.output)
    if output.exists() and any(path.name != DRAFT for path in output.iterdir()):
        raise FileExistsError(f"{output} is not empty; export into a new folder")
    if not folder.checkpoint.is_dir():
        raise FileNotFoundError(
            f"{folder.path} is no output of `tp-attention train`: it has no checkpoint/"
        )

    with ExitStack() as stack:
        if os.access(folder.path, os.W_OK):  # a read-only folder cannot be locked
            stack.enter_context(folder.locked())
        stack.enter_context(redirect_stdout(sys.stderr))  # DeepSpeed talks on stdout
        progress = folder.progress()
        if progress is None:
            raise FileNotFoundError(f"{folder.checkpoint} holds no complete checkpoint")
        _export(folder.checkpoint, progress, _settings_of_run(args, progress), output)

    if args.json:
        print(json.dumps({"step": progress["step"], "folder": str(output)}))
    else:
        print(output)
    return 0


def _settings_of_run(args: Namespace, progress: dict[str, Any]) -> Settings:
    if args.config:
        file, *overrides = args.config
        return read_settings(file, overrides)
    if "settings" not in progress:
        raise ValueError(
            f"{args.run} does not record its settings; "
            "add --config with its YAML file and any key=value"
        )
    known = {field.name for field in fields(Settings)}
    return Settings(**{key: value for key, value in progress["settings"].items() if key in known})


def _export(folder: Path, progress: dict[str, Any], settings: Settings, output: Path) -> None:
    config = config_for(settings, 1)
    config.name_or_path = settings.model
    checkpoint = _open_checkpoint(folder)

    # The first release recorded only the model's name, and later ones record its settings.
    recorded = progress["run"]["model"]
    has_settings = isinstance(recorded, dict)
    # Loading unties a head that differs from the embedding, whatever the config says.
    if has_settings:
        config.tie_word_embeddings = recorded.get("tie_word_embeddings", config.tie_word_embeddings)
    elif checkpoint.has_own_head and settings.lora is None:
        config.tie_word_embeddings = False

    model = outline(settings, config, 1)
    if has_settings:
        reason = difference(recorded, settings_of(model))
        if reason:
            raise ValueError(
                f"{settings.model} is not the model that this run began with: {reason}"
            )
    if not settings.from_scratch:
        text_files = fetch(settings.model, TEXT_FILES)
        model.generation_config = read_generation_config(text_files, settings.model_config)
    stop_at_endings(model, progress)

    state_of(model).engine_access = _StoredWeights(
        folder=folder,
        entries={id(entry.tensor): entry for entry in entries(model, ties=False)},
        read_whole=checkpoint.reader(settings, config),
    )
    with drafting(output) as draft:
        save_text_files(model, tokenizer_for(settings), draft)
        model.save_pretrained(draft)


class _TorchCheckpoint:
    """The checkpoint of a run without DeepSpeed, whose index describes whole tensors."""

    def __init__(self, folder: Path) -> None:
        self._shards = folder / checked_manifest(folder, Group())["shards"]
        self._stored = tensors_in(read_index(self._shards))
        self.has_own_head = f"model/{_HEAD}" in self._stored

    def reader(self, settings: Settings, config: PretrainedConfig) -> ReadWhole:
        def read(name: str) -> Tensor:
            key = f"model/{name}"
            metadata = self._stored[key]
            value = torch.empty(metadata.size, dtype=metadata.properties.dtype)
            read_boxes({key: TensorBox.all_of(value)}, self._shards)
            return value

        return read


class _DeepSpeedCheckpoint:
    """DeepSpeed's checkpoint, which holds each TP rank's shards and does not say how they join."""

    def __init__(self, folder: Path) -> None:
        self._engine = StoredEngine(folder)
        self.has_own_head = not self._engine.are_tied(_HEAD, _EMBEDDING)

    def reader(self, settings: Settings, config: PretrainedConfig) -> ReadWhole:
        as_trained = outline(settings, config, self._engine.tp_size)
        by_name = {entry.name: entry for entry in entries(as_trained)}
        return lambda name: self._engine.whole(by_name[name])


def _open_checkpoint(folder: Path) -> _TorchCheckpoint | _DeepSpeedCheckpoint:
    tag = latest_tag(folder)
    if tag:
        return _DeepSpeedCheckpoint(folder / tag)
    return _TorchCheckpoint(folder)


@dataclass
class _StoredWeights(Access):
    """Stands in for the weights of a model on the meta device.

    Saving asks for each as it needs it, so that only one output file is ever in memory.
    """

    folder: Path
    entries: dict[int, Entry]  # by the `id` of the model's tensor
    read_whole: ReadWhole

    def read(self, tensor: Tensor) -> Tensor:
        entry = self.entries[id(tensor)]
        try:
            value = self.read_whole(entry.name)
        except KeyError:
            raise ValueError(
                f"{self.folder} is another model's checkpoint: it lacks {entry.name}"
            ) from None
        if value.shape != entry.shape:
            raise ValueError(
                f"{entry.name} has shape {tuple(value.shape)} in {self.folder}, not {entry.shape}"
            )
        return value.to(tensor.dtype)
