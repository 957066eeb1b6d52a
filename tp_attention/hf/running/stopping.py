"""Have all ranks stop `generate` at the same token, whatever criteria each of them was given."""

from collections.abc import Sequence

from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList
from transformers.generation import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria

from ...parallel.communication.group import Group

_ALIKE_ON_ALL_RANKS = (MaxLengthCriteria, EosTokenCriteria)


class _StopTogether(StoppingCriteria):
    """Stops a row when any criterion on any rank does. That costs a small collective a step."""

    def __init__(self, criteria: Sequence[StoppingCriteria], group: Group) -> None:
        self.criteria = StoppingCriteriaList(criteria)
        self.group = group
        for criterion in criteria:
            if hasattr(criterion, "eos_token_id"):  # by which `generate` knows to pad finished rows
                self.eos_token_id = criterion.eos_token_id

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: object) -> Tensor:
        is_done = self.criteria(input_ids, scores, **kwargs)
        return self.group.all_reduce(is_done.int()) > 0


def shared_criteria(
    given: Sequence[StoppingCriteria], max_time: float | None, group: Group
) -> StoppingCriteriaList | None:
    """Return what `generate` must get in place of the caller's criteria and of `max_time`.

    It is None if no rank has a criterion that could decide otherwise than the other ranks do.
    Every rank must call it.
    """
    alike = [criterion for criterion in given if type(criterion) in _ALIKE_ON_ALL_RANKS]
    unsure = [criterion for criterion in given if criterion not in alike]
    if max_time is not None and not any(type(each) is MaxTimeCriteria for each in given):
        unsure.append(MaxTimeCriteria(max_time))
    if group.size == 1 or not any(group.gather_objects(bool(unsure))):
        return None
    return StoppingCriteriaList([*alike, _StopTogether(unsure, group)])
