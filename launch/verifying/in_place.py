"""Compare a model that is sharded in place with transformers' own, which each rank loads whole."""

from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...hf.in_place.examples import Inputs, candidate_inputs, generated_logits
from ...hf.weights.hub import fetch_with_weights
from ...hf.weights.loading import from_pretrained
from ...parallel.communication.mesh import Mesh
from ...parallel.saving.whole import full_state_dict
from ...plans.proof.trace import Example, Trace, floats_in
from .exact import NEW_TOKENS, Exactness, GradientDifference
from .rounded import WorkResult, error_limit


def compare_in_place(name: str, mesh: Mesh, dtype: torch.dtype) -> tuple[Exactness, WorkResult]:
    """Compare in float32, and then a forward pass in `dtype`. Every rank must call it."""
    model, reference = _load_both(name, mesh, torch.float32)
    inputs, expected = _first_that_runs(reference)
    errors = [_error(_outputs(model, inputs), expected), _gradient_error(model, reference, inputs)]
    errors.append(_differing_tokens(model, reference, inputs))

    del model, reference  # first, to free their memory
    model, reference = _load_both(name, mesh, dtype)
    rounded = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    errors.append(_error(_outputs(model, rounded), expected))
    errors.append(_error(_outputs(reference, rounded), expected))

    worst = torch.tensor(mesh.world.gather_objects(errors)).amax(0).tolist()
    output_error, gradient_error, differing_tokens, ours, theirs = worst
    exactness = Exactness(output_error, gradient_error, int(differing_tokens))
    return exactness, WorkResult("a forward pass", ours, error_limit([theirs]), refusal=None)


def _load_both(
    name: str, mesh: Mesh, dtype: torch.dtype
) -> tuple[PreTrainedModel, PreTrainedModel]:
    torch.manual_seed(0)
    model = from_pretrained(name, mesh, dtype)
    reference, report = type(model).from_pretrained(
        fetch_with_weights(name), dtype=dtype, output_loading_info=True
    )
    if report["missing_keys"]:  # each has drawn its own
        ours = full_state_dict(model)
        reference.load_state_dict({key: ours[key] for key in report["missing_keys"]}, strict=False)
    return model, reference.to(mesh.device)


def _first_that_runs(reference: PreTrainedModel) -> tuple[Inputs, list[Tensor]]:
    failures = []
    for inputs in candidate_inputs(reference):
        try:
            return inputs, _outputs(reference, inputs)
        except Exception as error:  # the model's code can raise anything
            failures.append(error)
    raise ValueError(f"we know of no input for {type(reference).__name__}: {failures[0]!r}")


@torch.no_grad()
def _outputs(model: PreTrainedModel, inputs: Inputs) -> list[Tensor]:
    return [x.float() for x in floats_in(model(**inputs))]


def _error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """Return the worst difference, as a share of the largest value of its tensor."""
    errors = []
    for x, reference in zip(actual, expected, strict=True):
        errors.append((x - reference).abs().max() / reference.abs().max().clamp(min=1e-30))
    return float(torch.stack(errors).max())


def _gradient_error(model: PreTrainedModel, reference: PreTrainedModel, inputs: Inputs) -> float:
    for each in (model, reference):
        Trace(each, Example(kwargs=inputs), dtype=None, skipped=()).backward()
    difference = GradientDifference(model)
    for name, parameter in reference.named_parameters():
        if parameter.grad is not None:
            difference.subtract(name, parameter.grad)
    return difference.worst_error()


def _differing_tokens(model: PreTrainedModel, reference: PreTrainedModel, inputs: Inputs) -> int:
    if not model.can_generate():
        return 0
    ours, theirs = (generated_logits(each, inputs, NEW_TOKENS) for each in (model, reference))
    return int((ours.argmax(2) != theirs.argmax(2)).sum())
