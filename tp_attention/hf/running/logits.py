"""Run a language model's own `forward` without ever gathering its logits.

That `forward` calls `lm_head`, and may then scale or softcap the result. Since it treats each logit
by itself, it is as right on this rank's columns as on all. Code of the user's may not be, so
wherever some would see the logits, it gets them whole.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ...parallel.communication.collectives import keep_slice
from ...parallel.layers.watchers import (
    has_users_hook_or_patch,
    has_users_patch,
    is_library_code,
    output_hooks,
)
from ...parallel.sharding.heads import split_evenly
from ...parallel.sharding.model_state import state_of
from ..architectures.multimodal import WRAPPERS, decoder_of
from ..architectures.table import architecture_of
from ..compat import Arguments, Method
from ..modules.vocabulary import Head
from .call import calling_head_by


def user_sees_logits(model: PreTrainedModel) -> bool:
    """Whether the user's code could see what the head returns in the model's `forward`."""
    head = model.lm_head
    is_peft_copy = hasattr(type(head), "adapter_layer_names") and hasattr(head, "modules_to_save")
    if not isinstance(head, Head) and not is_peft_copy:
        return True
    if has_users_patch(head) or not all(map(is_library_code, output_hooks(head))):
        return True
    # A hook on the decoder runs just before the head, and may call the head itself.
    is_hooked = any(map(has_users_hook_or_patch, (model.base_model, decoder_of(model))))
    return is_hooked or not is_library_code(type(model).forward)


def forward_with_own_logits(
    model: PreTrainedModel, forward: Method, kwargs: Arguments
) -> CausalLMOutputWithPast:
    """Run `forward`, and return its output with only this rank's columns of the logits."""
    if not user_sees_logits(model):
        with calling_head_by(_own_columns):
            return forward(**kwargs)
    out = forward(**kwargs)
    group = state_of(model).mesh.tp
    out.logits = keep_slice(out.logits, group, -1, split_evenly(out.logits.shape[-1], group.size))
    return out


def finish_logits(model: PreTrainedModel, temperature: float, product: Tensor) -> Tensor:
    """Do to the head's `product` what the model's `forward` would, and apply a temperature."""
    architecture = architecture_of(decoder_of(model).config)
    factor = _setting(model, architecture.logit_factor)
    divisor = _setting(model, architecture.logit_divisor)
    softcap = _setting(model, architecture.logit_softcap)
    logits = product
    if factor is not None:
        logits = logits * factor
    if divisor is not None:
        logits = logits / divisor
    if softcap is not None:
        logits = torch.tanh(logits / softcap) * softcap
    if temperature != 1:
        logits = logits / temperature
    return logits


def no_logits(hidden: Tensor) -> Tensor:
    """Return what a head call gives the model's `forward` when it has kept the result itself."""
    return hidden.new_zeros(len(hidden), 0, 1)


def _own_columns(head: Callable[..., Tensor], hidden: Tensor) -> Tensor:
    return head(hidden, keep_split=True)


def _setting(model: PreTrainedModel, name: str | None) -> float | None:
    config = model.config
    if config.model_type in WRAPPERS and WRAPPERS[config.model_type].applies_softcap:
        config = config.text_config
    # A config keeps any key that its file has, but the model reads only those of its class.
    if name is None or not hasattr(type(config), name):
        return None
    return vars(model).get(name, getattr(config, name))  # some models keep their own copy
