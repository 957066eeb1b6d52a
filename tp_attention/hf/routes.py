"""The two ways in which a transformers model is sharded, and the choice between them."""

from transformers import PreTrainedModel

from ..parallel.communication.mesh import Mesh
from ..plans.in_place.sharding import shard_in_place
from .architectures.checks import is_llama_like
from .architectures.probe import prove_architecture
from .in_place.methods import wrap_methods
from .in_place.probe import proven_plan
from .sharding import agree_on_settings, shard_model


def shard_transformers_model(model: PreTrainedModel, mesh: Mesh, sequence_parallel: bool) -> None:
    """Prove the model's plan and apply it. Every rank must call it.

    A decoder that is laid out like Llama gets our attention and caches. Any other model keeps its
    own, on this rank's heads.
    """
    agree_on_settings(model, mesh, sequence_parallel)
    if is_llama_like(model):
        prove_architecture(model, mesh, sequence_parallel)
        shard_model(model, mesh, sequence_parallel)
    else:
        shard_in_place(model, proven_plan(model, mesh, sequence_parallel), mesh)
        wrap_methods(model, mesh)
