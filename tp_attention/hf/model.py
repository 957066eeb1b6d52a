"""Shard a transformers model in place. Its decoder layers stay transformers' own."""

from torch import nn
from transformers import PreTrainedModel

from ..kernels.cpu import linear
from ..parallel.agreement import agree
from ..parallel.heads import plan_heads
from ..parallel.layers import VocabParallelEmbedding
from ..parallel.mesh import Mesh
from ..parallel.model_state import ModelState, attach_state
from ..parallel.randomness import drop_by_rank
from ..parallel.replicas import sum_gradients
from ..parallel.shards import convert
from ..positions.rope import RotaryEmbedding
from . import forward, generation, saving
from .compat import override, remove_output_hooks
from .families import Family, family_of
from .fused_layer import fuse
from .layers import DecoderAttention, GatedMLP, NoRotary, ScaledEmbedding, quicken
from .logprobs import Head
from .loss import VocabParallelLoss


def shard_model(model: PreTrainedModel, mesh: Mesh, sequence_parallel: bool) -> None:
    config, decoder = model.config, model.base_model
    family = family_of(config)
    _check_layout(model, family)
    plan_heads(config.num_attention_heads, config.num_key_value_heads, mesh.tp_size)  # refuse before changing anything
    settings = {f"config.{key}": value for key, value in config.to_dict().items() if key != "_name_or_path"}
    agree(mesh.tp, "the model's set-up", settings | {"dtype": model.dtype, "sequence_parallel": sequence_parallel})

    layer_types = getattr(config, "layer_types", None) or [None] * len(decoder.layers)
    ropes = {layer_type: RotaryEmbedding(config, layer_type) for layer_type in set(layer_types)}
    for layer, layer_type in zip(decoder.layers, layer_types, strict=False):
        layer.self_attn = DecoderAttention(layer.self_attn, config, family, ropes[layer_type], mesh)
        layer.mlp = GatedMLP(layer.mlp, family, mesh)
        layer.self_attn.sequence_parallel = layer.mlp.sequence_parallel = sequence_parallel
        if family.norm_offset == 0:
            fuse(layer)
    decoder.rotary_emb = NoRotary()
    for norm in [decoder.norm, *(m for layer in decoder.layers for m in layer.children() if m._parameters)]:
        quicken(norm, family)
        if sequence_parallel:
            sum_gradients(norm, mesh)

    for layer in decoder.layers if sequence_parallel else ():
        for dropout in (module for module in layer.children() if isinstance(module, nn.Dropout)):
            drop_by_rank(dropout, mesh.tp)

    scaled = decoder.embed_tokens._buffers.pop("embed_scale", None) is not None
    convert(decoder.embed_tokens, ScaledEmbedding if scaled else VocabParallelEmbedding).shard(mesh)
    state = ModelState(mesh)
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


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, DecoderAttention) for module in model.modules())


def _refuse_resize(*_: object) -> None:
    raise ValueError("resize_token_embeddings cannot change a sharded model; resize first, then call tpa.parallelize")


def _check_layout(model: PreTrainedModel, family: Family) -> None:
    """Refuse a model with parts that its family does not account for: they would be dropped or left whole."""
    if is_sharded(model):
        raise ValueError(f"this {type(model).__name__} is sharded already")
    inputs = (
        (["qkv_proj"], ["gate_up_proj"]) if family.fused else (["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"])
    )
    expected = {"self_attn": {*inputs[0], "o_proj"}, "mlp": {*inputs[1], "down_proj"}}
    if family.qk_norm:
        expected["self_attn"] |= {"q_norm", "k_norm"}
    for name in ("embed_tokens", "layers", "norm", "rotary_emb"):
        if not hasattr(model.base_model, name):
            raise ValueError(f"{type(model).__name__} has no `{name}`, so it is not laid out like Llama")
    for layer in model.base_model.layers:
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
