"""The plan of a transformers model: which role each module of its base model has.

transformers' own `base_model_tp_plan` says which projections are column-parallel and which are
row-parallel. This file turns that into roles, and `table.py` has what such a plan cannot say.
"""

from collections.abc import Mapping

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from ...parallel.sharding.heads import plan_heads
from ...plans.apply import matches, resolve
from ...plans.parts import has_parameters
from ...plans.roles import AttentionParallel, MLPParallel, Role, VocabParallel
from ..compat import HFModule
from .multimodal import decoder_of
from .roles import ExpertsParallel, LatentAttentionParallel
from .table import USUAL_ATTENTION, USUAL_MLP, architecture_of


def plan_of(model: PreTrainedModel) -> dict[str, Role]:
    """Return the roles of a whole model's modules, by their paths from its base model."""
    config = model.config
    decoder = model.base_model
    architecture = architecture_of(config)
    given = resolve(decoder, architecture.roles(config))

    roles: dict[str, Role] = {}
    for index, layer in enumerate(layers_of(model)):
        for name, block in layer.named_children():
            path = f"{architecture.layers}.{index}.{name}"
            role = given.get(path) or _role_of(path, block, config)
            if role is not None:
                roles[path] = role
    return {**roles, **given, embedding_path(model): VocabParallel()}


def layers_of(model: PreTrainedModel) -> nn.ModuleList:
    """Return the decoder layers of a model, whether it is sharded or not."""
    decoder = decoder_of(model)
    return getattr(decoder, architecture_of(decoder.config).layers)


def embedding_path(model: PreTrainedModel) -> str:
    """Return the path of the token embedding, from the base model."""
    embedding = model.base_model.get_input_embeddings()
    paths = {module: path for path, module in model.base_model.named_modules()}
    return paths[embedding]


def heads_of(config: PretrainedConfig) -> tuple[int, int]:
    """Return the numbers of the first layer's query and KV heads. A latent counts as one."""
    config = config_of_layer(config, 0)
    heads = config.num_attention_heads
    if has_latent(config):
        return heads, 1
    return heads, getattr(config, "num_key_value_heads", None) or heads


def config_of_layer(config: PretrainedConfig, index: int) -> PretrainedConfig:
    """Return a config that may be asked for one layer's heads, where the layers differ in them."""
    if getattr(config, "is_heterogeneous", False):
        return config.per_layer_config[index]
    return config


def check_heads(config: PretrainedConfig, tp_size: int) -> None:
    """Raise a ValueError unless each rank can get some heads of every layer."""
    plan_heads(*heads_of(config), tp_size)
    key_heads = getattr(config, "linear_num_key_heads", tp_size)
    if tp_size > key_heads:
        raise ValueError(
            f"{tp_size} ranks exceed the {key_heads} key heads of the linear attention; use 1 to "
            f"{key_heads} for tensor parallelism and the rest for context or data parallelism"
        )


def has_latent(config: PretrainedConfig) -> bool:
    return bool(getattr(config, "kv_lora_rank", None))


def settings_at(config: PretrainedConfig, index: int) -> dict[str, object]:
    """Return one layer's entry in each of the config's lists that has one for every layer."""
    settings = {}
    for key, value in vars(config).items():
        if key.endswith(("token_id", "architectures")):
            continue
        if isinstance(value, list | tuple) and len(value) >= config.num_hidden_layers:
            settings[key] = value[index]
    return settings


def _role_of(path: str, block: nn.Module, config: PretrainedConfig) -> Role | None:
    # transformers' attention functions read `is_causal`, and its experts' kernels `experts`.
    if hasattr(block, "is_causal"):
        return _attention_role(path, block, config)
    if "experts" in block._modules:
        return _experts_role(path, block, config)
    return _mlp_role(path, block, config)


def _attention_role(path: str, block: HFModule, config: PretrainedConfig) -> Role | None:
    heads, kv_heads = heads_of(config)
    if has_latent(config):
        return LatentAttentionParallel(heads)
    columns, rows = _projections(path, block, config, USUAL_ATTENTION)
    if len(rows) != 1 or not columns:
        return None
    head_dim = getattr(getattr(block, rows[0]), "in_features", 0) // heads

    # A plan lists the projections in the order q, k, v and then any others, or else a fused one.
    q = k = v = qkv = None
    if hasattr(block, "is_kv_shared_layer"):  # it may have no v, or use an earlier layer's k and v
        q, k, v = (*columns, None, None)[:3]
        kv_heads = heads // block.num_key_value_groups
    elif len(columns) == 1:
        qkv = columns[0]
    elif len(columns) == 2:
        return None
    else:
        q, k, v = columns[:3]
    per_head = columns[3:] + [name for name, _ in block.named_parameters(recurse=False)]
    per_kv_head = []
    shared = []
    for name, weight in _norms_in(block).items():
        if weight.shape == (head_dim,):
            shared.append(name)
        elif weight.numel() == heads * head_dim:
            per_head.append(name)
        elif weight.numel() == kv_heads * head_dim:
            per_kv_head.append(name)
    return AttentionParallel(
        heads,
        num_kv_heads=kv_heads,
        q=q,
        k=k,
        v=v,
        qkv=qkv,
        out=rows[0],
        per_head=per_head,
        per_kv_head=per_kv_head,
        shared=shared,
    )


def _mlp_role(path: str, block: nn.Module, config: PretrainedConfig) -> MLPParallel | None:
    columns, rows = _projections(path, block, config, USUAL_MLP)
    if not columns or len(rows) != 1:
        return None
    learned_activations = []
    for name, child in block.named_children():
        if has_parameters(child) and all(weight.ndim < 2 for weight in child.parameters()):
            learned_activations.append(name)
    return MLPParallel(up=columns, down=rows[0], shared=learned_activations)


def _experts_role(path: str, block: nn.Module, config: PretrainedConfig) -> Role:
    shared = {}
    whole = []
    for name, child in block.named_children():
        if name == "experts" or not has_parameters(child):
            continue
        role = _mlp_role(f"{path}.{name}", child, config)
        if role is None:
            whole.append(name)
        else:
            shared[name] = role
    return ExpertsParallel(experts="experts", shared=shared, whole=whole)


def _projections(
    path: str, block: nn.Module, config: PretrainedConfig, usual: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Name a block's column-parallel children and its row-parallel ones, in the plan's order."""
    styles = {}
    for pattern, style in (config.base_model_tp_plan or {}).items():
        parent, _, name = pattern.rpartition(".")
        if matches(parent, path):
            styles[name] = style
    for name, style in usual.items():
        styles.setdefault(name, style)

    children = dict(block.named_children())
    columns = [name for name, style in styles.items() if name in children and "colwise" in style]
    rows = [name for name, style in styles.items() if name in children and "rowwise" in style]
    return columns, rows


def _norms_in(block: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weight of each child that has one and is no projection."""
    weights = {}
    for name, child in block.named_children():
        if has_parameters(child) and not isinstance(child, nn.Linear) and not child._modules:
            weights[name] = next(child.parameters())
    return weights
