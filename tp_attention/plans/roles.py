"""The roles that a plan can give to a module. Their fields name the module's parts."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from torch import nn

from .parts import check_projections, features_in, features_out, find

_HEAD_ATTRIBUTES = (
    "heads",
    "n_head",
    "n_heads",
    "n_local_heads",
    "nhead",
    "num_attention_heads",
    "num_heads",
    "num_q_heads",
    "all_head_size",
    "d_model",
    "d_out",
    "dim",
    "embed_dim",
    "hidden_size",
    "inner_dim",
    "n_embd",
    "q_size",
    "split_size",
)
_KV_HEAD_ATTRIBUTES = (
    "kv_heads",
    "n_kv_head",
    "n_kv_heads",
    "n_local_heads",
    "n_local_kv_heads",
    "num_key_value_heads",
    "num_kv_heads",
    "kv_dim",
    "kv_size",
)
_GROUP_ATTRIBUTES = ("group_size", "n_rep", "num_key_value_groups", "num_queries_per_kv")


@dataclass(frozen=True)
class Role:
    """What a module does, as far as sharding it needs to know."""

    def check(self, path: str, module: nn.Module) -> None:
        """Raise a ValueError unless the role fits the `module` at `path`. It changes nothing."""


# From a module's path, with `*` for any one part of it, to that module's role or roles.
Plan = Mapping[str, Role | Sequence[Role]]


@dataclass(frozen=True)
class Several(Role):
    """The roles of a module that holds more than one block, such as attention and an MLP."""

    roles: tuple[Role, ...]


@dataclass(frozen=True)
class Replicated(Role):
    """A module that every rank keeps whole, with all that is in it."""


@dataclass(frozen=True)
class VocabParallel(Role):
    """An embedding or an output head, of which each rank keeps the rows of some tokens.

    Whatever is tied to it is sharded alike. A head gives whole logits on every rank.
    """

    def check(self, path: str, module: nn.Module) -> None:
        if not isinstance(module, nn.Embedding | nn.Linear) or module._modules:
            raise ValueError(
                f"{path} is a {type(module).__name__}, and no plain nn.Embedding or nn.Linear"
            )
        for option in ("max_norm", "scale_grad_by_freq", "sparse"):
            if getattr(module, option, None):
                raise ValueError(f"{path} has {option}, with which it cannot be sharded")


@dataclass(frozen=True, kw_only=True)
class BlockRole(Role):
    """Column-parallel projections, work on this rank's share, and a row-parallel projection."""

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the column-parallel projections."""
        raise NotImplementedError

    @property
    def output(self) -> str:
        """The name of the row-parallel projection."""
        raise NotImplementedError

    @property
    def projections(self) -> tuple[str, ...]:
        """The names of the inputs, and then that of the output."""
        return *self.inputs, self.output

    @property
    def parts(self) -> list[str]:
        """The names of all that the role accounts for."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class MLPParallel(BlockRole):
    """An MLP, of which each rank keeps some hidden features.

    A name may be a dotted path, so the role also fits a layer that holds the projections loosely.

    Attributes:
        up: The projection into the hidden features, or several, such as gate and up. One that is
            twice as wide as the hidden features holds the gate and the up projection, end to end.
        down: The projection out of the hidden features.
        shared: Parts with parameters that serve all features alike, such as a learned activation.
        feature_attributes: Attributes that hold the number of hidden features. Each rank gets its
            own number.
    """

    up: str | Sequence[str]
    down: str
    shared: Sequence[str] = ()
    feature_attributes: Sequence[str] = ()

    @property
    def inputs(self) -> tuple[str, ...]:
        if isinstance(self.up, str):
            return (self.up,)
        return tuple(self.up)

    @property
    def output(self) -> str:
        return self.down

    @property
    def parts(self) -> list[str]:
        return [*self.projections, *self.shared]

    def fused_projections(self, module: nn.Module) -> list[str]:
        """Name those of the inputs that hold both the gate and the up projection."""
        width = features_in(find(module, self.down))
        return [name for name in self.inputs if features_out(find(module, name)) == 2 * width]

    def check(self, path: str, module: nn.Module) -> None:
        _check_lists(self, "shared", "feature_attributes")
        check_projections(path, module, self.projections)
        width = features_in(find(module, self.down))
        for name in self.inputs:
            made = features_out(find(module, name))
            if made not in (width, 2 * width):
                raise ValueError(
                    f"{path}.{name} makes {made} features, and {self.down} reads {width}"
                )


@dataclass(frozen=True)
class AttentionParallel(BlockRole):
    """Attention, of which each rank keeps some heads.

    A name may be a dotted path. The fields from `per_head` on may name parts that only some of the
    matching modules have.

    Attributes:
        num_heads: The number of query heads.
        num_kv_heads: The number of key and value heads. The default is `num_heads`.
        q: The projection that makes the queries. `k` and `v` make the keys and values.
        kv: In place of `k` and `v`, one projection that holds all of k and then all of v.
        qkv: In place of all three, one projection that holds all of q, then k, then v.
        interleaved: Whether a fused projection instead holds the first KV head's queries, key and
            value, and then the next one's.
        out: The output projection.
        per_head: What else has a part for each query head: projections, norms, tables, parameters
            and buffers. An argument of `forward` may be named too, if its third dimension from the
            end counts heads, or rows × heads. A mapping gives the dimension of each name's weights.
        per_kv_head: The same for the key and value heads.
        shared: Modules, parameters and arguments that serve all heads alike and take gradients,
            such as a norm of one head.
        head_attributes: Attributes that hold the number of query heads, or their width. Each rank
            gets the value for its own heads. The default has the usual names, such as `num_heads`,
            `n_head` and `embed_dim`. Write `config.n_head` for one of the module's config.
        kv_head_attributes: The same for the key and value heads.
        group_attributes: The same for the number of query heads that read one KV head.
    """

    num_heads: int
    _: KW_ONLY
    num_kv_heads: int | None = None
    q: str | None = None
    k: str | None = None
    v: str | None = None
    kv: str | None = None
    qkv: str | None = None
    interleaved: bool = False
    out: str
    per_head: Sequence[str] | Mapping[str, int] = ()
    per_kv_head: Sequence[str] | Mapping[str, int] = ()
    shared: Sequence[str] = ()
    head_attributes: Sequence[str] = _HEAD_ATTRIBUTES
    kv_head_attributes: Sequence[str] = _KV_HEAD_ATTRIBUTES
    group_attributes: Sequence[str] = _GROUP_ATTRIBUTES

    @property
    def kv_heads(self) -> int:
        """`num_kv_heads`, or its default."""
        return self.num_kv_heads or self.num_heads

    @property
    def inputs(self) -> tuple[str, ...]:
        names = (self.q, self.k, self.v, self.kv, self.qkv)
        return tuple(name for name in names if name is not None)

    @property
    def output(self) -> str:
        return self.out

    @property
    def parts(self) -> list[str]:
        return [*self.projections, *self.per_head, *self.per_kv_head, *self.shared]

    def heads_in(self, name: str) -> tuple[int, int]:
        """Return how many query heads a part has, and how many key and value heads together."""
        if name == self.qkv:
            return self.num_heads, 2 * self.kv_heads
        if name == self.kv:
            return 0, 2 * self.kv_heads
        if name in (self.k, self.v, *self.per_kv_head):
            return 0, self.kv_heads
        return self.num_heads, 0

    def fused_projections(self, module: nn.Module) -> list[str]:
        """Name the projection that holds all of q, then k, then v, if there is one."""
        if self.qkv is None or self.interleaved:
            return []
        return [self.qkv]

    def check(self, path: str, module: nn.Module) -> None:
        _check_lists(self, "per_head", "per_kv_head", "shared")
        _check_lists(self, "head_attributes", "kv_head_attributes", "group_attributes")
        given = {field for field in ("q", "k", "v", "kv", "qkv") if getattr(self, field)}
        if given not in ({"q", "k", "v"}, {"q", "kv"}, {"qkv"}):
            raise ValueError(f"the role of {path} needs q=, k= and v=, or q= and kv=, or qkv=")
        check_projections(path, module, self.projections)
        for name in self.inputs:
            size = features_out(find(module, name))
            if size % sum(self.heads_in(name)):
                raise ValueError(
                    f"{path}.{name} makes {size} features, which do not fit {self.num_heads} "
                    f"query heads and {self.kv_heads} KV heads; check num_heads and num_kv_heads"
                )


def _check_lists(role: Role, *fields: str) -> None:
    for field in fields:
        names = getattr(role, field)
        if isinstance(names, str):
            raise ValueError(f"{field} takes a list of names; write {field}=[{names!r}]")
