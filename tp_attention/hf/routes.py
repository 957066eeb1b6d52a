"""The two ways in which a transformers model is sharded, and the choice between them."""

from transformers import PreTrainedModel

from ..parallel.communication.mesh import Mesh
from ..plans.in_place.sharding import shard_in_place
from .architectures.checks import is_llama_like
from .architectures.multimodal import WRAPPERS, language_part
from .architectures.probe import prove_architecture
from .in_place.methods import wrap_methods
from .in_place.probe import proven_plan
from .sharding import agree_on_settings, shard_model
from .weights.saving import guard_weights


def shard_transformers_model(model: PreTrainedModel, mesh: Mesh, sequence_parallel: bool) -> None:
    """Prove the model's plan and apply it. Every rank must call it.

    A decoder that is laid out like Llama gets our attention and caches. Any other model keeps its
    own, on this rank's heads.
    """
    agree_on_settings(model, mesh, sequence_parallel)
    if is_llama_like(model):
        prove_architecture(language_part(model), mesh, sequence_parallel)
        shard_model(model, mesh, sequence_parallel)
        _shard_towers(model, mesh)
    else:
        shard_in_place(model, proven_plan(model, mesh, sequence_parallel), mesh)
        wrap_methods(model, mesh)


def _shard_towers(model: PreTrainedModel, mesh: Mesh) -> None:
    """Shard a multimodal model's encoders in place. One whose plan is not proven stays whole."""
    wrapper = WRAPPERS.get(model.config.model_type)
    for name in wrapper.towers if wrapper else ():
        tower = getattr(model.base_model, name, None)
        if tower is None:
            continue
        try:
            roles = proven_plan(tower, mesh, sequence_parallel=False)
        except ValueError:  # on every rank
            continue
        shard_in_place(tower, roles, mesh)
        guard_weights(tower)
