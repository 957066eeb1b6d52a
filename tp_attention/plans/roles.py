"""The roles that a plan can give to a module. Their fields name the module's children."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from torch import nn


@dataclass(frozen=True)
class Role:
    """What a module does, as far as sharding it needs to know."""

    def check(self, path: str, module: nn.Module) -> None:
        """Raise a ValueError unless the role fits the `module` at `path`. It changes nothing."""


# From a module's path, with `*` for any one part of it, to that module's role.
Plan = Mapping[str, Role]


@dataclass(frozen=True)
class Replicated(Role):
    """A module that every rank keeps whole, such as a table of positions."""


@dataclass(frozen=True)
class VocabParallel(Role):
    """An embedding, of which each rank keeps some rows."""

    def check(self, path: str, module: nn.Module) -> None:
        if not isinstance(module, nn.Embedding):
            raise ValueError(f"{path} is a {type(module).__name__}, and no nn.Embedding")


@dataclass(frozen=True)
class MLPParallel(Role):
    """An MLP, of which each rank keeps some hidden features.

    Attributes:
        up: The projection into the hidden features, or several, such as gate and up. One that is
            twice as wide as the hidden features holds the gate and then the up projection.
        down: The projection out of the hidden features.
        shared: Children with parameters that serve all features alike, as a learned activation.
    """

    _: KW_ONLY
    up: str | Sequence[str]
    down: str
    shared: Sequence[str] = ()

    @property
    def inputs(self) -> tuple[str, ...]:
        """`up` as a tuple."""
        if isinstance(self.up, str):
            return (self.up,)
        return tuple(self.up)

    def fused_projections(self, module: nn.Module) -> list[str]:
        """Name those of the inputs that hold both the gate and the up projection."""
        width = getattr(module, self.down).in_features
        return [name for name in self.inputs if getattr(module, name).out_features == 2 * width]

    def check(self, path: str, module: nn.Module) -> None:
        projections = [*self.inputs, self.down]
        check_projections(path, module, projections)
        check_all_parts_are_named(path, module, [*projections, *self.shared])


@dataclass(frozen=True)
class AttentionParallel(Role):
    """Self-attention, of which each rank keeps some heads.

    The fields from `per_head` on may name parts that only some configurations have.

    Attributes:
        num_heads: The number of query heads.
        num_kv_heads: The number of key and value heads. The default is `num_heads`.
        q: The projection that makes the queries. `k` and `v` make the keys and values.
        qkv: In place of those three, one projection that holds all of q, then k, then v.
        interleaved: Whether `qkv` holds the q, k and v of the first head, then of the next.
        out: The output projection.
        per_head: Further projections, norms and parameters with a part for each query head.
        per_kv_head: The same for the key and value heads.
        shared: Children that serve all heads alike, such as a norm of one head.
        whole: Projections that every rank keeps whole.
        inner: Projections to the query heads that read something else than the module's input.
        head_attributes: Integer attributes that grow with the number of query heads, such as that
            number or the width of all heads. Each rank gets the value for its own heads.
        kv_head_attributes: The same for the key and value heads.
    """

    num_heads: int
    _: KW_ONLY
    num_kv_heads: int | None = None
    q: str | None = None
    k: str | None = None
    v: str | None = None
    qkv: str | None = None
    interleaved: bool = False
    out: str
    per_head: Sequence[str] = ()
    per_kv_head: Sequence[str] = ()
    shared: Sequence[str] = ()
    whole: Sequence[str] = ()
    inner: Sequence[str] = ()
    head_attributes: Sequence[str] = ("num_heads", "num_attention_heads")
    kv_head_attributes: Sequence[str] = ("num_key_value_heads",)

    @property
    def kv_heads(self) -> int:
        """`num_kv_heads`, or its default."""
        return self.num_kv_heads or self.num_heads

    @property
    def projections(self) -> list[str]:
        """The names of the projections that the module must have."""
        return [name for name in (self.q, self.k, self.v, self.qkv, self.out) if name is not None]

    @property
    def parts(self) -> list[str]:
        """The names of all children and parameters that the role accounts for."""
        optional = [*self.per_head, *self.per_kv_head, *self.shared, *self.whole, *self.inner]
        return [*self.projections, *optional]

    def fused_projections(self, module: nn.Module) -> list[str]:
        """Name the projection that sharding splits into q, k and v, if there is one."""
        if self.qkv is None or self.interleaved:
            return []
        return [self.qkv]

    def check(self, path: str, module: nn.Module) -> None:
        children = dict(module.named_children())
        optional = [name for name in (*self.whole, *self.inner) if name in children]
        for name in children.keys() & {*self.per_head, *self.per_kv_head}:
            # A norm has no children, so a part that has some is an adapter around a projection.
            if isinstance(children[name], nn.Linear) or children[name]._modules:
                optional.append(name)
        check_projections(path, module, [*self.projections, *optional])
        check_all_parts_are_named(path, module, self.parts)


def check_projections(path: str, module: nn.Module, names: Sequence[str]) -> None:
    """Raise a ValueError unless each of these children is a plain `nn.Linear`."""
    for name in names:
        child = module._modules.get(name)
        if child is None:
            raise ValueError(f"{path} has no `{name}`")
        if type(child) is not nn.Linear:
            raise ValueError(
                f"{path}.{name} is a {type(child).__module__}.{type(child).__name__}; only plain "
                "nn.Linear can be sharded, so load unquantised weights and add adapters afterwards "
                "with tpa.get_peft_model"
            )


def check_all_parts_are_named(path: str, module: nn.Module, names: Sequence[str]) -> None:
    """Raise a ValueError if the module has other parameters. They would get wrong gradients."""
    for parameter_path, _ in module.named_parameters():
        part = parameter_path.partition(".")[0]
        if part not in names:
            raise ValueError(f"{path} has a `{part}`, which its plan does not name")
