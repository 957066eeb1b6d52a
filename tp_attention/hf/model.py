"""Shard a transformers model in place. Its decoder layers stay transformers' own."""

from torch import nn
from transformers import PreTrainedModel

from ..kernels.cpu import linear
from ..parallel.communication.agreement import agree
from ..parallel.communication.mesh import Mesh
from ..parallel.layers.linear import VocabParallelEmbedding
from ..parallel.layers.randomness import drop_by_rank
from ..parallel.layers.replicas import sum_gradients
from ..parallel.sharding.heads import plan_heads
from ..parallel.sharding.model_state import ModelState, attach_state
from ..parallel.sharding.shards import convert
from ..positions.rope import RotaryEmbedding, head_size
from .architectures.families import FAMILIES, Family, check_config, is_listed, unsupported
from .architectures.layout import blocks_of, check_layout, has_parameters, heads_of
from .compat import override, remove_output_hooks
from .modules.fused_layer import fuse
from .modules.hosted.attention import HostedAttention
from .modules.hosted.experts import ExpertBlock
from .modules.hosted.latent import LatentAttention
from .modules.hosted.mlp import HostedMLP
from .modules.hosted.rotary import keep_frequencies, length_rope
from .modules.pieces import Pieces
from .modules.structure import Structure
from .modules.tuned import (
    DecoderAttention,
    DecoderBlock,
    GatedMLP,
    NoRotary,
    ScaledEmbedding,
    TokenBlock,
    quicken,
)
from .running import forward, generation
from .running.logprobs import Head
from .running.loss import VocabParallelLoss
from .weights import saving


def shard_model(model: PreTrainedModel, mesh: Mesh, sequence_parallel: bool) -> None:
    config, decoder = model.config, model.base_model
    check_model(model)
    plan_heads(*heads_of(config), mesh.tp_size)  # refuse before changing anything
    settings = {
        f"config.{key}": value for key, value in config.to_dict().items() if key != "_name_or_path"
    }
    agree(
        mesh.cp_tp,
        "the model's set-up",
        settings | {"dtype": model.dtype, "sequence_parallel": sequence_parallel},
    )

    original_modules = [path for path, _ in model.named_modules()]
    family, embedding = FAMILIES.get(config.model_type), decoder.get_input_embeddings()
    replaced = (
        {type(block) for layer in decoder.layers for _, block, _ in blocks_of(layer)}
        if family
        else set()
    )
    _tune(decoder, family, mesh) if family else _host(decoder, mesh)
    for owner, part in [
        (each, child) for each in (decoder, *decoder.layers) for child in each.children()
    ]:
        if isinstance(part, DecoderBlock):
            part.sequence_parallel = sequence_parallel
            if isinstance(part, TokenBlock):
                part.pieces = Pieces(owner)
            elif isinstance(part, ExpertBlock):
                part.experts.pieces = Pieces(owner)
        elif isinstance(part, nn.Dropout) and sequence_parallel:
            drop_by_rank(part, mesh.tp)
        elif part not in (embedding, decoder.layers) and has_parameters(part):  # a norm
            quicken(part, family or Family(), owner)
            if sequence_parallel:
                sum_gradients(part, mesh)

    scaled = embedding._buffers.pop("embed_scale", None) is not None
    convert(embedding, ScaledEmbedding if scaled else VocabParallelEmbedding).shard(mesh)
    state = ModelState(mesh, sequence_parallel=sequence_parallel, original_modules=original_modules)
    state.structure = Structure(decoder, mesh, replaced)
    attach_state(model, state)
    attach_state(decoder, state)
    remove_output_hooks(decoder)
    override(decoder, "forward", forward.run_decoder)
    override(model, "save_pretrained", saving.save_pretrained)
    override(model, "resize_token_embeddings", _refuse_resize)
    if hasattr(model, "lm_head"):
        convert(model.lm_head, Head).shard(mesh)
        model.lm_head.gather_output, model.lm_head.matmul = True, linear
        model.loss_function = VocabParallelLoss(mesh)
        override(model, "forward", forward.run_language_model)
        generation.install(model)


def check_model(model: PreTrainedModel) -> None:
    if is_sharded(model):
        raise ValueError(f"this {type(model).__name__} is sharded already")
    check_config(model.config)
    if family := FAMILIES.get(model.config.model_type):
        _check_family(model, family)
    try:
        if not is_listed(model.config):
            check_layout(model)
    except ValueError as error:
        raise unsupported(model.config, error) from None


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, DecoderBlock) for module in model.modules())


def _tune(decoder: PreTrainedModel, family: Family, mesh: Mesh) -> None:
    config = decoder.config
    layer_types = getattr(config, "layer_types", None) or [None] * len(decoder.layers)
    ropes = {layer_type: _rope_of(decoder, layer_type) for layer_type in set(layer_types)}
    for layer, layer_type in zip(decoder.layers, layer_types, strict=False):
        if layer._modules:
            layer.self_attn = DecoderAttention(
                layer.self_attn, config, family, ropes[layer_type], mesh
            )
            layer.self_attn.layer_type = layer_type
            layer.mlp = GatedMLP(layer.mlp, family, mesh)
            if family.norm_offset == 0:
                fuse(layer)
    decoder.rotary_emb = NoRotary()


def _rope_of(decoder: PreTrainedModel, layer_type: str | None) -> RotaryEmbedding:
    """Most families turn all of a head whatever `partial_rotary_factor` says. Their own frequencies show which do."""
    buffers = decoder.rotary_emb._buffers
    frequencies = buffers.get(f"{layer_type}_inv_freq", buffers.get("inv_freq"))
    turns_all = frequencies is not None and 2 * len(frequencies) == head_size(decoder.config)
    return RotaryEmbedding(decoder.config, layer_type, partial=not turns_all)


def _host(decoder: PreTrainedModel, mesh: Mesh) -> None:
    rope = length_rope(decoder, decoder.config)
    keep_frequencies(decoder)
    for index, layer in enumerate(decoder.layers):
        for name, block, role in blocks_of(layer):
            if role in ("mlp", "experts"):
                setattr(layer, name, (HostedMLP if role == "mlp" else ExpertBlock)(block, mesh))
            else:
                kind = HostedAttention if role == "attention" else LatentAttention
                setattr(layer, name, kind(block, decoder.config, index, rope, mesh))


def _refuse_resize(*_: object) -> None:
    raise ValueError(
        "resize_token_embeddings cannot change a sharded model; resize first, then call tpa.parallelize"
    )


def _check_family(model: PreTrainedModel, family: Family) -> None:
    """Refuse a model with parts that its family does not account for: they would be dropped or left whole."""
    inputs = (
        (["qkv_proj"], ["gate_up_proj"])
        if family.fused
        else (["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"])
    )
    expected = {"self_attn": {*inputs[0], "o_proj"}, "mlp": {*inputs[1], "down_proj"}}
    if family.qk_norm:
        expected["self_attn"] |= {"q_norm", "k_norm"}
    for name in ("embed_tokens", "layers", "norm", "rotary_emb"):
        if not hasattr(model.base_model, name):
            raise ValueError(
                f"{type(model).__name__} has no `{name}`, so it is not laid out like Llama"
            )
    for layer in (
        layer for layer in model.base_model.layers if layer._modules
    ):  # a miniature empties some
        for name, parts in expected.items():
            block = getattr(layer, name, nn.Module())
            found = {path.split(".")[0] for path, _ in block.named_parameters()}
            if found != parts:
                raise ValueError(
                    f"{type(model).__name__}'s {name} has {sorted(found)}; its family needs {sorted(parts)}"
                )
            for part in parts - {"q_norm", "k_norm"}:
                if (kind := type(getattr(block, part))) is not nn.Linear:
                    raise ValueError(
                        f"{name}.{part} is a {kind.__module__}.{kind.__name__}; only plain nn.Linear can be sharded, "
                        "so load unquantised weights and add adapters afterwards with tpa.get_peft_model"
                    )
