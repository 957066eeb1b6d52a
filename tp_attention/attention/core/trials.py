"""The scratch calls by which the core's two fast routes are compared with their twins."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from ...kernels.chip import why_no_triton
from ...kernels.route import Case, Route, Scratch, with_gradients
from .masks import Mask
from .parts import PartialAttention, ScoreSettings, finish

Attend = Callable[[Tensor, Tensor, Tensor, Mask, ScoreSettings, bool], Sequence[Tensor]]
_MOST_HEADS = 8  # a larger group runs the same code, and the twin's scores would take much memory
_SINK = (
    5.0  # near the log-sum-exp of the scratch calls, so that an error in that shows in the output
)


@dataclass(frozen=True)
class _AttentionRoute(Route):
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
        """The timed case leaves out the log-sum-exp's gradient, which few calls have and which doubles backward."""
        group = min(self.group, _MOST_HEADS)
        kv_heads = min(2, _MOST_HEADS // group)
        q = scratch.heads(2, kv_heads * group, queries, self.head_size)
        k = scratch.heads(2, kv_heads, keys, self.head_size)
        v = scratch.heads(2, kv_heads, keys, self.value_size)
        for_out = scratch.heads(2, kv_heads * group, queries, self.value_size)
        scoring = ScoreSettings(
            self.head_size**-0.5, 2.0 if softcap else None, sinks=q.new_full((1,), _SINK)
        )

        def output(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out, *rest = attend(q, k, v, mask, scoring, with_lse)
            if not with_lse:
                return out
            lse = rest[0].detach() if is_timed else rest[0]
            return finish(PartialAttention(out, lse), scoring, lse.dtype)

        def run(attend: Attend) -> list[Tensor]:
            if self.backward:
                return with_gradients(partial(output, attend), (q, k, v), for_out)
            return [output(attend, q, k, v)]

        return Case(partial(run, self.fast), partial(run, self.twin))


@dataclass(frozen=True)
class TilesRoute(_AttentionRoute):
    """Between them, its cases reach each private op that the chip has, in each layout."""

    name = "PyTorch's attention ops"

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        past = 430  # on the CPU, the keys then cross its tiles of 512
        yield self._case(
            scratch, Mask(past), queries=scratch.tokens, keys=past + scratch.tokens, is_timed=True
        )
        padding = scratch.padding(130)[:, None, None]
        yield self._case(scratch, Mask(given=padding), queries=65, keys=130)
        yield self._case(scratch, Mask(1, 40, padding), queries=129, keys=130)
        yield self._case(scratch, Mask(0), queries=65, keys=40)
        yield self._case(scratch, Mask(), queries=1, keys=past + scratch.tokens)


@dataclass(frozen=True)
class SpansRoute(_AttentionRoute):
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
        mask = Mask(past)
        if self.packed:
            mask = mask._replace(documents=[[keys // 2, 1, keys - keys // 2 - 1], [keys - 65, 65]])
        if self.padded:
            mask = mask._replace(given=scratch.padding(keys)[:, None, None])
        if self.window:
            mask = mask._replace(window=scratch.tokens // 2)
        yield case(mask, queries=scratch.tokens, keys=keys, is_timed=True)
        yield case(Mask(given=mask.given), queries=33, keys=keys)
