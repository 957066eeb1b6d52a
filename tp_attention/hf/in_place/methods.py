"""What a transformers model needs around its methods, once it is sharded in place."""

from torch import Tensor, nn
from transformers import PreTrainedModel

from ...parallel.communication.mesh import Mesh
from ...parallel.layers.randomness import share_rng
from ...parallel.sharding.model_state import ModelState, attach_state, state_of
from ...parallel.training.guards.inputs import compare_inputs
from ...plans.in_place.hosts import Host
from ..compat import Arguments, override, size_static_caches_by_use
from ..running.generation import generate_together
from ..weights.saving import guard_weights


def wrap_methods(model: PreTrainedModel, mesh: Mesh) -> None:
    """Wrap the methods of `model`, and those of the transformers models inside it."""
    state = ModelState(mesh)
    models = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    for part in models:
        attach_state(part, state)
        guard_weights(part)
    if mesh.tp_size == 1:
        return

    for part in models:
        if part.can_generate():
            override(part, "generate", generate_together)
            size_static_caches_by_use(part)
    model.register_forward_pre_hook(_check_call, with_kwargs=True)
    # PEFT calls a model's `forward` without its hooks, so the blocks look as well.
    for module in model.modules():
        if isinstance(module, PreTrainedModel | Host):
            module.register_forward_pre_hook(_refuse_attention_weights, with_kwargs=True)


def _refuse_attention_weights(module: nn.Module, args: tuple, kwargs: Arguments) -> None:
    is_wanted = kwargs.get("output_attentions")
    if is_wanted is None and isinstance(module, PreTrainedModel):
        is_wanted = module.config.output_attentions
    if is_wanted:
        raise ValueError("output_attentions is not supported: each rank has only its own heads")


def _check_call(model: PreTrainedModel, args: tuple, kwargs: Arguments) -> None:
    state = state_of(model)
    if model.training and not state.has_trained:
        share_rng(state.mesh.tp, state.mesh.device)  # one rank may have drawn more since sharding
        state.has_trained = True
    given = {f"argument {index}": value for index, value in enumerate(args)} | kwargs
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    compare_inputs(state.mesh, state.mesh.tp, "the model's inputs", tensors)
