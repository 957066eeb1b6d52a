"""Shard a transformers model in place. Its decoder layers stay transformers' own."""

from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedModel

from ..parallel.communication.agreement import agree
from ..parallel.communication.mesh import Mesh
from ..parallel.layers.linear import VocabParallelEmbedding
from ..parallel.layers.randomness import drop_by_rank
from ..parallel.layers.replicas import sum_gradients
from ..parallel.sharding.model_state import ModelState, attach_state
from ..plans.apply import Sharder, apply_plan
from ..plans.parts import has_parameters
from ..plans.roles import AttentionParallel, MLPParallel, Role, VocabParallel
from .architectures.checks import checked_plan
from .architectures.families import FAMILIES
from .architectures.multimodal import WRAPPERS, decoder_of, language_part
from .architectures.plans import check_heads, layers_of
from .architectures.roles import DeltaNetParallel, ExpertsParallel, LatentAttentionParallel
from .compat import override, remove_output_hooks
from .modules.blocks import DecoderBlock
from .modules.hosted.attention import HostedAttention
from .modules.hosted.delta_net import DeltaNet
from .modules.hosted.experts import LooseExperts, shard_experts
from .modules.hosted.latent import LatentAttention
from .modules.hosted.mlp import HostedMLP
from .modules.hosted.rotary import keep_frequencies_exact, length_dependent_rope
from .modules.structure import Structure
from .modules.tuned.decoder import tune_decoder
from .modules.vocabulary import shard_embedding, shard_head
from .running import forward, generation
from .running.loss import VocabParallelLoss
from .weights.saving import guard_weights

_SHARDERS: Mapping[type[Role], Sharder] = {
    AttentionParallel: HostedAttention,
    LatentAttentionParallel: LatentAttention,
    DeltaNetParallel: DeltaNet,
    MLPParallel: HostedMLP,
    ExpertsParallel: shard_experts,
    VocabParallel: shard_embedding,
}


def shard_model(model: PreTrainedModel, mesh: Mesh, sequence_parallel: bool) -> None:
    """Apply the model's plan, tune it if its family allows, and wrap its methods.

    Whoever gives the model weights must also call `prove_architecture`. Every rank must call it.
    """
    decoder = decoder_of(model)
    config = decoder.config
    # Whatever refuses the model comes before the first change to it.
    refuse_sharded(model)
    roles = checked_plan(language_part(model))
    check_heads(config, mesh.tp_size)

    state = ModelState(mesh, sequence_parallel=sequence_parallel)
    state.original_modules = [path for path, _ in model.named_modules()]
    apply_plan(decoder, roles, mesh, _SHARDERS)
    if config.model_type in FAMILIES:
        replaced_classes = tune_decoder(decoder, FAMILIES[config.model_type])
    else:
        replaced_classes = set()
        _set_up_hosted_attentions(decoder)
    _set_up_layers(decoder, mesh, sequence_parallel)
    state.structure = Structure(decoder, mesh, replaced_classes)
    attach_state(model, state)
    attach_state(decoder, state)

    remove_output_hooks(decoder)
    override(decoder, "forward", forward.run_decoder)
    guard_weights(model)
    if decoder is not model.base_model:
        state.text_model = WRAPPERS[model.config.model_type].decoder
        attach_state(model.base_model, state)
        override(model.base_model, "forward", forward.run_wrapper)
        for part in (model.base_model, decoder):
            guard_weights(part)
    if hasattr(model, "lm_head"):
        shard_head(model.lm_head, mesh)
        model.loss_function = VocabParallelLoss(mesh)
        override(model, "forward", forward.run_language_model)
        generation.install(model)


def is_sharded(model: nn.Module) -> bool:
    """Whether `model` is, or wraps, a transformers model that we have sharded."""
    return any(isinstance(module, DecoderBlock) for module in model.modules())


def refuse_sharded(model: nn.Module) -> None:
    if is_sharded(model):
        raise ValueError(f"this {type(model).__name__} is sharded already")


def agree_on_settings(model: PreTrainedModel, mesh: Mesh, sequence_parallel: bool) -> None:
    settings = {f"config.{key}": value for key, value in model.config.to_dict().items()}
    settings.pop("config._name_or_path", None)  # each host may have its own copy of the folder
    for value in settings.values():
        if isinstance(value, dict):  # the config of a part
            value.pop("_name_or_path", None)
    settings["dtype"] = model.dtype
    settings["sequence_parallel"] = sequence_parallel
    agree(mesh.cp_tp, "the model's set-up", settings)


def _set_up_hosted_attentions(decoder: PreTrainedModel) -> None:
    rope = length_dependent_rope(decoder, decoder.config)
    keep_frequencies_exact(decoder)
    for index, layer in enumerate(layers_of(decoder)):
        for block in layer.children():
            if isinstance(block, HostedAttention):
                block.follow_config(decoder.config, index, rope)


def _set_up_layers(decoder: PreTrainedModel, mesh: Mesh, sequence_parallel: bool) -> None:
    """Under sequence parallelism, whatever stands between the blocks sees this rank's tokens."""
    layers = layers_of(decoder)
    for parent in (decoder, *layers):
        for child in parent.children():
            if isinstance(child, DecoderBlock):
                child.place_in(parent, sequence_parallel)
            elif (
                not sequence_parallel
                or child is layers
                or isinstance(child, VocabParallelEmbedding)
            ):
                continue
            elif isinstance(child, LooseExperts):
                raise ValueError("sequence_parallel is not supported with its kind of experts")
            elif isinstance(child, nn.Dropout):
                drop_by_rank(child, mesh.tp)
            elif has_parameters(child):
                sum_gradients(child, mesh)
