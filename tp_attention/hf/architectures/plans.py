"""The plan of a transformers model: which role each module of its base model has.

transformers' own `base_model_tp_plan` says which projections are column-parallel and which are
row-parallel. This file turns that into roles, and `table.py` has what such a plan cannot say.
"""

from collections.abc import Mapping

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from ...plans.apply import matches, resolve
from ...plans.parts import has_parameters
from ...plans.roles import AttentionParallel, MLPParallel, Role, VocabParallel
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
    return getattr(model.base_model, architecture_of(model.config).layers)


def embedding_path(model: PreTrainedModel) -> str:
    """Return the path of the token embedding, from the base model."""
    embedding = model.base_model.get_input_embeddings()
    paths = {module: path for path, module in model.base_model.named_modules()}
    return paths[embedding]


def heads_of(config: PretrainedConfig) -> tuple[int, int]:
    """Return the numbers of query and KV heads. A latent counts as one KV head."""
    heads = config.num_attention_heads
    if has_latent(config):
        return heads, 1
    return heads, getattr(config, "num_key_value_heads", None) or heads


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


def _attention_role(path: str, block: nn.Module, config: PretrainedConfig) -> Role | None:
    heads, kv_heads = heads_of(config)
    if has_latent(config):
        return LatentAttentionParallel(heads)
    columns, rows = _projections(path, block, config, USUAL_ATTENTION)
    if len(rows) != 1 or len(columns) in (0, 2):
        return None

    # A plan lists the projections in the order q, k, v and then any others, or else a fused one.
    if len(columns) == 1:
        q = k = v = None
        qkv = columns[0]
    else:
        q, k, v = columns[:3]
        qkv = None
    per_head = columns[3:] + [name for name, _ in block.named_parameters(recurse=False)]
    per_kv_head = []
    shared = []
    head_dim = getattr(getattr(block, rows[0]), "in_features", 0) // heads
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
