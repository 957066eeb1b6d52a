"""Find the parts of a decoder by their structure, and refuse by name what we cannot shard."""

from collections.abc import Iterator
from typing import Any, Literal

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from ...positions.rope import head_size

ATTENTION_OUTPUTS = ("o_proj", "out_proj", "dense")
MLP_OUTPUTS = ("down_proj", "fc2", "c_proj", "w2", "dense_4h_to_h", "output_linear")
Role = Literal["attention", "latent attention", "mlp", "experts"]


def output_of(module: nn.Module, names: tuple[str, ...]) -> str:
    """The name of its output projection, or ""."""
    return next((name for name in names if module._modules.get(name) is not None), "")


def role_of(module: nn.Module) -> Role | None:
    if output_of(module, ATTENTION_OUTPUTS):
        return "latent attention" if "kv_b_proj" in module._modules else "attention"
    return (
        "experts"
        if "experts" in module._modules
        else "mlp"
        if output_of(module, MLP_OUTPUTS)
        else None
    )


def blocks_of(layer: nn.Module) -> list[tuple[str, nn.Module, Role]]:
    return [
        (name, child, role) for name, child in layer.named_children() if (role := role_of(child))
    ]


def heads_of(config: PretrainedConfig) -> tuple[int, int]:
    """Query and KV heads. A latent counts as one KV head."""
    heads = config.num_attention_heads
    return heads, 1 if getattr(config, "kv_lora_rank", None) else getattr(
        config, "num_key_value_heads", None
    ) or heads


def settings_at(config: PretrainedConfig, index: int) -> dict[str, Any]:
    """One layer's entries in the config's lists."""
    lists = {key: value for key, value in vars(config).items() if isinstance(value, list | tuple)}
    return {
        key: value[index]
        for key, value in lists.items()
        if len(value) >= config.num_hidden_layers
        and not key.endswith(("token_id", "architectures"))
    }


def check_layout(model: PreTrainedModel) -> None:
    """Refuse a model with matrices that we would leave whole, or with a state besides K and V."""
    decoder = model.base_model
    for module in model.modules():
        if "A_log" in module._parameters or any(
            isinstance(child, nn.Conv1d) for child in module.children()
        ):
            raise ValueError(
                f"{type(module).__name__} is a state-space, linear-attention or convolution layer"
            )
    if not isinstance(layers := getattr(decoder, "layers", None), nn.ModuleList):
        raise ValueError(
            f"{type(decoder).__name__} has no `layers`, so it is not laid out like Llama"
        )
    if not hasattr(model.config, "num_attention_heads") or decoder.config is not model.config:
        raise ValueError("its config is not that of one decoder")
    if type(head := model.get_output_embeddings()) is nn.Linear and head is not getattr(
        model, "lm_head", None
    ):
        raise ValueError("its output layer is not called lm_head")
    _refuse_matrices(decoder, [layers, decoder.get_input_embeddings()])
    for layer in filter(has_parameters, layers):
        blocks = blocks_of(layer)
        _refuse_matrices(layer, [block for _, block, _ in blocks])
        if (count := sum(role.endswith("attention") for _, _, role in blocks)) != 1:
            raise ValueError(f"{type(layer).__name__} has {count} attention modules")
        for name, block, role in blocks:
            _check_block(name, block, role, model.config)


def _check_block(name: str, block: Any, role: Role, config: PretrainedConfig) -> None:
    if role == "experts":
        if not hasattr(block.experts, "is_transposed"):
            raise ValueError(
                f"{type(block.experts).__name__} does not hold its experts as transformers' kernels need"
            )
        for path, child in block.named_children():
            if role_of(child) == "mlp":
                _check_block(f"{name}.{path}", child, "mlp", config)
        return
    for path, child in _with_matrices(block):
        if type(child) is not nn.Linear and "norm" not in path:
            raise ValueError(
                f"{name}.{path} is a {type(child).__module__}.{type(child).__name__}; only plain nn.Linear can be "
                "sharded, so load unquantised weights and add adapters afterwards with tpa.get_peft_model"
            )
    width = (
        block._modules[output_of(block, ATTENTION_OUTPUTS)].in_features
        if role == "attention"
        else 0
    )
    size = head_size(config)
    if width and (width, getattr(block, "head_dim", size)) != (
        config.num_attention_heads * size,
        size,
    ):
        raise ValueError(
            f"{type(block).__name__} has other heads, or values of another size, than the config's"
        )


def _refuse_matrices(module: nn.Module, known: list[nn.Module]) -> None:
    for name, child in _with_matrices(module):
        if child not in known:
            raise ValueError(
                f"{type(module).__name__} has a `{name}`, which is neither attention nor an MLP"
            )


def _with_matrices(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return (
        (name, child)
        for name, child in module.named_children()
        if any(p.ndim > 1 for p in child.parameters())
    )


def has_parameters(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())
