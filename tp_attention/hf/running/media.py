"""The inputs that only multimodal models and Gemma 4 have, and that go with the tokens."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...parallel.communication.agreement import agree
from ...parallel.sharding.model_state import ModelState
from ...parallel.training.guards.inputs import compare_inputs
from ..architectures.multimodal import has_media
from ..compat import CACHE, Arguments
from .inputs import cached_length, token_key

_SIZES_OF_IMAGES = ("image_grid_thw", "video_grid_thw", "mm_token_type_ids")


def add_positions(base: PreTrainedModel, kwargs: Arguments) -> None:
    """Give a call the positions on three axes that Qwen's wrapper would work out for it."""
    compute = getattr(base, "compute_3d_position_ids", None)
    if compute is None or kwargs.get("position_ids") is not None:
        return
    tokens = kwargs[token_key(kwargs)]
    is_new_text = tokens.ndim == 2 and not cached_length(kwargs.get(CACHE))
    if is_new_text:
        forget_images(base)
    kwargs["position_ids"] = compute(
        input_ids=kwargs.get("input_ids"),
        inputs_embeds=tokens.new_empty(*tokens.shape[:2], 0),  # only its shape is read
        attention_mask=kwargs.get("attention_mask"),
        **{name: kwargs.get(name) for name in _SIZES_OF_IMAGES},
        **{CACHE: kwargs.get(CACHE)},
    )


def forget_images(base: PreTrainedModel) -> None:
    """Qwen's wrapper remembers by how much its last images have shifted the positions."""
    if hasattr(base, "rope_deltas"):
        base.rope_deltas = None


@torch.compiler.disable
def check_media(base: PreTrainedModel, state: ModelState, kwargs: Arguments) -> None:
    """Refuse images that differ within a replica, and a tower that only some replicas run."""
    mesh = state.mesh
    shares_weights = state.is_fully_sharded or state.engine_access is not None
    if shares_weights and base.training:
        advice = "Under FSDP2 and DeepSpeed, all replicas must run the same modules in a step"
        agree(mesh.dp, "a pass", {"whether the batch has images": has_media(kwargs)}, advice)
    if has_media(kwargs):
        tensors = {name: x for name, x in kwargs.items() if isinstance(x, Tensor)}
        compare_inputs(mesh, mesh.cp_tp, "the model's inputs", tensors)


def with_embeddings(decoder: PreTrainedModel, kwargs: Arguments) -> Arguments:
    """Return the arguments with all that the decoder would look up for its ids, in their place."""
    ids = kwargs.get("input_ids")
    if ids is None:
        return kwargs
    kwargs = kwargs | {"input_ids": None, "inputs_embeds": decoder.get_input_embeddings()(ids)}
    if _has_inputs_per_layer(decoder):
        kwargs["per_layer_inputs"] = decoder.get_per_layer_inputs(ids, None)
    return kwargs


def check_embeddings(decoder: PreTrainedModel, kwargs: Arguments) -> None:
    """Gemma 4 would search its whole table for the ids that embeddings came from."""
    lacks_ids = kwargs.get("input_ids") is None and kwargs.get("per_layer_inputs") is None
    if lacks_ids and _has_inputs_per_layer(decoder):
        raise ValueError("with inputs_embeds, a sharded Gemma 4 needs per_layer_inputs too")


def own_tokens_of(kwargs: Arguments, split: Callable[[Tensor], Tensor]) -> Arguments:
    """Return a decoder's arguments for this rank's tokens. `split` takes them from (B, Q, ...)."""
    key = token_key(kwargs)
    own = kwargs | {key: split(kwargs[key])}
    if kwargs.get("per_layer_inputs") is not None:
        own["per_layer_inputs"] = split(kwargs["per_layer_inputs"])

    # Qwen3-VL adds further features to the images' tokens after its first layers.
    is_image = kwargs.get("visual_pos_masks")
    if is_image is not None:
        own["visual_pos_masks"] = split(is_image)
        own_features = []
        for features in kwargs["deepstack_visual_embeds"]:
            zeros = features.new_zeros(*is_image.shape, features.shape[1])
            in_rows = zeros.index_put((is_image,), features)
            own_features.append(split(in_rows)[own["visual_pos_masks"]])
        own["deepstack_visual_embeds"] = own_features
    return own


def _has_inputs_per_layer(decoder: PreTrainedModel) -> bool:
    return hasattr(decoder, "embed_tokens_per_layer")
