"""The scratch calls by which the core's two fast routes are compared with their twins."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from ...kernels.chip import why_no_triton
from ...kernels.route import Case, Route, Scratch, with_gradients
from .masks import Mask
from .parts import PartialAttention, ScoreSettings, finish

# A route: (q, k, v, mask, scoring, with_lse) -> the output and, if asked for, the log-sum-exp.
Attend = Callable[[Tensor, Tensor, Tensor, Mask, ScoreSettings, bool], Sequence[Tensor]]

_ROWS = 2
_SOFTCAP = 2.0
# A larger group runs the same code, and the twin's scores would take much memory.
_MAX_HEADS = 8
# This is near the log-sum-exp of the scratch calls, so that an error in that shows in the output.
_SINK = 5.0


@dataclass(frozen=True)
class _AttentionRoute(Route):
    """One kind of attention call, with the two functions that are compared on it."""

    head_size: int
    value_size: int
    group: int
    backward: bool
    fast: Attend = field(compare=False)
    twin: Attend = field(compare=False)

    def _case(
        self,
        scratch: Scratch,
        mask: Mask,
        *,
        queries: int,
        keys: int,
        with_lse: bool = True,
        softcap: bool = False,
        is_timed: bool = False,
    ) -> Case:
        """Make one call on random tensors, to be run by the fast route and by its twin.

        A timed case leaves out the gradient of the log-sum-exp, which few real calls have and
        which doubles the work of backward.
        """
        group = min(self.group, _MAX_HEADS)
        kv_heads = min(2, _MAX_HEADS // group)
        q = scratch.heads(_ROWS, kv_heads * group, queries, self.head_size)
        k = scratch.heads(_ROWS, kv_heads, keys, self.head_size)
        v = scratch.heads(_ROWS, kv_heads, keys, self.value_size)
        grad_out = scratch.heads(_ROWS, kv_heads * group, queries, self.value_size)
        scoring = ScoreSettings(
            scale=self.head_size**-0.5,
            softcap=_SOFTCAP if softcap else None,
            sinks=q.new_full((1,), _SINK),
        )

        def output(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            results = attend(q, k, v, mask, scoring, with_lse)
            if not with_lse:
                return results[0]
            out, lse = results
            if is_timed:
                lse = lse.detach()
            return finish(PartialAttention(out, lse), scoring, lse.dtype)

        def run(attend: Attend) -> list[Tensor]:
            if self.backward:
                return with_gradients(partial(output, attend), (q, k, v), grad_out)
            return [output(attend, q, k, v)]

        return Case(partial(run, self.fast), partial(run, self.twin))


@dataclass(frozen=True)
class TilesRoute(_AttentionRoute):
    """PyTorch's private ops on tiles. The cases reach each op that the chip has, in each layout."""

    name = "PyTorch's attention ops"

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        case = partial(self._case, scratch)
        past = 430  # on the CPU, the keys then cross its tiles of 512
        keys = past + scratch.tokens
        yield case(Mask(offset=past), queries=scratch.tokens, keys=keys, is_timed=True)
        padding = scratch.padding(130)[:, None, None]
        yield case(Mask(given=padding), queries=65, keys=130)
        yield case(Mask(offset=1, window=40, given=padding), queries=129, keys=130)
        yield case(Mask(offset=0), queries=65, keys=40)
        yield case(Mask(), queries=1, keys=keys)


@dataclass(frozen=True)
class SpansRoute(_AttentionRoute):
    """Our Triton kernel. The cases have whichever features of a mask the real call has."""

    name = "the flash kernel"

    with_lse: bool
    packed: bool
    padded: bool
    window: bool
    softcap: bool

    def why_not(self) -> str | None:
        return why_no_triton(self.device, self.dtype)

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        case = partial(self._case, scratch, with_lse=self.with_lse, softcap=self.softcap)
        past = 70
        keys = past + scratch.tokens
        mask = Mask(offset=past)
        if self.packed:
            half = keys // 2
            mask = mask._replace(documents=[[half, 1, keys - half - 1], [keys - 65, 65]])
        if self.padded:
            mask = mask._replace(given=scratch.padding(keys)[:, None, None])
        if self.window:
            mask = mask._replace(window=scratch.tokens // 2)
        yield case(mask, queries=scratch.tokens, keys=keys, is_timed=True)
        yield case(Mask(given=mask.given), queries=33, keys=keys)
