"""`tp-attention train`: check everything, pack the data, and run the loop on every rank."""

import json
import signal
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from ..hf.compat import enable_recomputation
from ..hf.loading import from_config, from_pretrained, skeleton
from ..optional import require
from ..parallel.agreement import agree, together
from ..parallel.mesh import Mesh
from .models import checked_config, fetch_weights, load_tokenizer
from .ranks import Layout, choose_layout, run_on_ranks, say
from .training.corpus import Corpus, pack
from .training.engines import deepspeed_config
from .training.loop import train
from .training.settings import Settings, read_settings


def run(args: Namespace) -> int:
    settings = read_settings(args.config, args.overrides)
    layout = choose_layout(args.tp or settings.tp, args.dp or settings.dp, args.device, args.timeout)
    return run_on_ranks(layout, work, settings, prepare(settings, layout), args.json)


def prepare(settings: Settings, layout: Layout) -> list[Path]:
    """Refuse what cannot run, and return the packed training and evaluation data."""
    if settings.batch_size % (settings.micro_batch_size * layout.dp):
        raise ValueError(
            f"batch_size={settings.batch_size} is no multiple of micro_batch_size={settings.micro_batch_size} "
            f"on each of dp={layout.dp} replicas"
        )
    if settings.tensorboard:
        require("tensorboard")
    try:
        config = checked_config(settings.model, layout.tp, **settings.model_config or {})
    except TypeError as error:
        raise ValueError(f"model_config: {error}") from None
    if settings.lora is not None:
        try:
            _add_lora(skeleton(config, Mesh(layout.tp), torch.float32, model_class=AutoModelForCausalLM), settings)
        except (TypeError, ValueError) as error:
            raise ValueError(f"lora: {error}") from None
    if settings.deepspeed:
        deepspeed_config(settings, layout.dp, config.hidden_size)
    tokenizer = _tokenizer(settings)
    if len(tokenizer) > config.vocab_size + 1:  # Gemma 3's has one token for images that its text models lack
        raise ValueError(
            f"the tokenizer has {len(tokenizer)} tokens, and the model's vocab_size is {config.vocab_size}"
        )
    sets = filter(None, (settings.data, settings.eval_data))
    packed = [pack(files, tokenizer, settings.sequence_length, Path(settings.output, "data")) for files in sets]
    if not settings.from_scratch:
        fetch_weights(settings.model)
    return packed


def work(mesh: Mesh, settings: Settings, packed: list[Path], as_json: bool = False) -> int:
    corpus, *held_out = (Corpus(path, settings.sequence_length) for path in packed)
    facts = {
        key: value for key, value in vars(settings).items() if not isinstance(value, str | list)
    }  # paths may differ
    agree(mesh.world, "train", facts | {"data": corpus.checksum})
    final = Path(settings.output, "final")
    with redirect_stdout(sys.stderr):  # DeepSpeed talks there
        model = build_model(settings, mesh)
        result = train(model, mesh, settings, corpus, held_out[0] if held_out else None)
    if result["step"] < settings.steps:
        say(f"saved at step {result['step']} on SIGTERM; the same command goes on from there")
        return 128 + signal.SIGTERM
    model.save_pretrained(final)
    with together(mesh.world):
        if mesh.rank == 0:
            _tokenizer(settings).save_pretrained(final)
            print(json.dumps(result | {"folder": str(final)}) if as_json else final)
    return 0


def build_model(settings: Settings, mesh: Mesh) -> PreTrainedModel:
    torch.manual_seed(settings.seed)
    changes = settings.model_config or {}
    # Only weights that train need float32. DeepSpeed keeps its own float32 copy of those.
    dtype = getattr(torch, settings.precision) if settings.lora is not None or settings.deepspeed else torch.float32
    if settings.from_scratch:
        config = checked_config(settings.model, mesh.tp_size, **changes)
        model = from_config(config, mesh, dtype, settings.sequence_parallel)
    else:
        model = from_pretrained(
            settings.model, mesh, dtype, settings.sequence_parallel, model_class=AutoModelForCausalLM, **changes
        )
    if settings.activation_checkpointing:
        enable_recomputation(model)
    return model if settings.lora is None else _add_lora(model, settings)


def _add_lora(model: PreTrainedModel, settings: Settings) -> nn.Module:
    from ..hf.lora import get_peft_model, peft

    defaults = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
    return get_peft_model(model, peft.LoraConfig(**defaults | (settings.lora or {})))


def _tokenizer(settings: Settings) -> PreTrainedTokenizerBase:
    beside_the_config = str(Path(settings.model).parent) if settings.model.endswith(".json") else settings.model
    return load_tokenizer(settings.tokenizer or beside_the_config)
