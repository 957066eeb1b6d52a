"""Several optimizers as one, such as Muon for the hidden matrices and AdamW for the rest."""

from collections.abc import Sequence

from torch.optim import Optimizer


class Combined(Optimizer):
    """Its `param_groups` are those of all `parts`, which have no parameter in common. They share its `state`."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = list(parts)

    def step(self) -> None:  # type: ignore[override]
        groups = iter(self.param_groups)
        for part in self.parts:  # `load_state_dict` replaces both
            part.param_groups = [next(groups) for _ in part.param_groups]
            part.state = self.state
            part.step()
