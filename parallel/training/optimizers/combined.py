"""Several optimizers as one, such as Muon for the hidden matrices and AdamW for the rest."""

from collections.abc import Sequence

from torch.optim import Optimizer


class Combined(Optimizer):
    """An optimizer that steps each of its `parts`, which must have no parameter in common.

    Its `param_groups` are those of all parts, and the parts share its `state`.
    """

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], defaults={})
        self.parts = list(parts)

    def step(self) -> None:  # type: ignore[override]
        start = 0
        for part in self.parts:
            # Hand both down at each step, because `load_state_dict` replaces them.
            stop = start + len(part.param_groups)
            part.param_groups = self.param_groups[start:stop]
            part.state = self.state
            part.step()
            start = stop
