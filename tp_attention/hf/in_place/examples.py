"""Small random inputs for a transformers model, made from its signature and its config."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PretrainedConfig, PreTrainedModel

ROWS = 2
NEW_TOKENS = 3
_LENGTH = 16
_PADDING = 3  # tokens at the end of the second row
_AUDIO_SAMPLES = 4000
_AUDIO_FRAMES = 64

Inputs = dict[str, Tensor]


def candidate_inputs(model: PreTrainedModel) -> Iterator[Inputs]:
    """Yield inputs on the model's device. A signature does not say which of them it accepts."""
    accepted = inspect.signature(type(model).forward).parameters
    generator = torch.Generator().manual_seed(0)
    known = {**_text(model, generator), **_media(model, generator)}
    if "grid_thw" in accepted:
        known |= _patches(model, generator)
    everything = {name: x.to(model.device) for name, x in known.items() if name in accepted}
    if "input_ids" not in everything:  # the mask would be of the audio, or of the decoder
        everything.pop("attention_mask", None)
    usual = {name: x for name, x in everything.items() if name != "encoder_hidden_states"}

    yield usual
    if len(usual) < len(everything):  # a decoder with cross-attention
        yield everything
    if "input_ids" in usual:  # a head for multiple choice takes (rows, choices, tokens)
        yield {name: x[None] for name, x in usual.items()}


def generated_logits(model: PreTrainedModel, inputs: Inputs, count: int = NEW_TOKENS) -> Tensor:
    """Return the logits of greedy steps with transformers' cache, (ROWS, count, vocabulary)."""
    settings = GenerationConfig(
        max_new_tokens=count,
        min_new_tokens=count,
        do_sample=False,
        num_beams=1,
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=0,
        decoder_start_token_id=0,
    )
    prompt = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    # A model's own `generate` may need files that only a checkpoint has, as Whisper's does.
    out = GenerationMixin.generate(model, **prompt, generation_config=settings)
    return torch.stack(out.logits, 1)


def _text(model: PreTrainedModel, generator: torch.Generator) -> Inputs:
    vocabulary = min(_settings(model, "vocab_size"), default=None)
    if vocabulary is None:
        return {}
    length = min([_LENGTH, *(n for n in _settings(model, "max_position_embeddings") if n > 0)])
    ends = [token for token in _settings(model, "eos_token_id") if 0 <= token < vocabulary]
    ids = torch.randint(vocabulary, (ROWS, length), generator=generator)
    if ends:  # some heads read the row at its one end token
        ids = ids.masked_fill(ids == ends[0], (ends[0] + 1) % vocabulary)
        ids[:, -1 - _PADDING] = ends[0]
    mask = torch.ones_like(ids)
    mask[1:, -_PADDING:] = 0
    width = _first(model, "cross_attention_hidden_size", "hidden_size") or 1
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "decoder_input_ids": ids.clone(),
        "encoder_hidden_states": torch.randn(ROWS, length - 1, width, generator=generator),
    }


def _media(model: PreTrainedModel, generator: torch.Generator) -> Inputs:
    shapes = {}
    side = _first(model, "image_size")
    if side:
        sides = (side, side) if isinstance(side, int) else tuple(side)
        frames = _settings(model, "num_frames")[:1]
        shapes["pixel_values"] = (ROWS, *frames, _first(model, "num_channels") or 3, *sides)

    bands = _first(model, "num_mel_bins")
    if bands and _first(model, "max_source_positions"):  # Whisper
        shapes["input_features"] = (ROWS, bands, 2 * _first(model, "max_source_positions"))
    elif _first(model, "input_feat_per_channel"):  # Speech2Text
        shapes["input_features"] = (ROWS, _AUDIO_FRAMES, _first(model, "input_feat_per_channel"))
    if bands and _first(model, "max_length"):  # a spectrogram
        shapes["input_values"] = (ROWS, _first(model, "max_length"), bands)
    else:
        shapes["input_values"] = (ROWS, _AUDIO_SAMPLES)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def _patches(model: PreTrainedModel, generator: torch.Generator) -> Inputs:
    """Return one image as Qwen's towers take it: its flat patches, and their grid."""
    names = ("spatial_merge_size", "in_channels", "temporal_patch_size", "patch_size")
    sizes = [_first(model, name) for name in names]
    if not all(type(size) is int for size in sizes):
        return {}
    merged, channels, frames, patch = sizes
    side = 2 * merged
    patches = torch.randn(side * side, channels * frames * patch**2, generator=generator)
    return {"hidden_states": patches, "grid_thw": torch.tensor([[1, side, side]])}


def _settings(model: PreTrainedModel, name: str) -> list[int]:
    """Return the values of an integer setting in the configs of the model and of its parts."""
    return [value for value in _values(model, name) if type(value) is int]


def _first(model: PreTrainedModel, *names: str) -> Any:
    return next((value for name in names for value in _values(model, name) if value), None)


def _values(model: PreTrainedModel, name: str) -> list[Any]:
    return [getattr(config, name, None) for config in configs_in(model.config)]


def configs_in(config: PretrainedConfig) -> Iterator[PretrainedConfig]:
    """Yield a config, and those of the model's parts."""
    yield config
    for value in vars(config).values():
        if isinstance(value, PretrainedConfig):
            yield from configs_in(value)
