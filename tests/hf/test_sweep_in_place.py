"""Every other model in transformers is right or refused.

`python -m tests.hf.test_sweep_in_place` prints the manual's list.
"""

import re

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

import tp_attention as tpa
from tests.hf.test_sweep import FLOAT32, MANUAL, listed_in_the_manual, print_those_that_are_right
from tests.in_place import small_config, small_model, usual_class
from tests.models import gradients
from tests.ranks import run_ranks
from tests.targets import sampled
from tp_attention.hf.architectures.checks import is_llama_like
from tp_attention.hf.in_place.examples import candidate_inputs, generated_logits
from tp_attention.hf.in_place.plans import block_roles
from tp_attention.parallel.sharding.inventory import entries
from tp_attention.plans.proof.trace import floats_in

ALL_TYPES = {*modeling_auto.MODEL_MAPPING_NAMES, *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
UNTRIED = "this test has no small model of it that runs"
MOST_WEIGHTS = 2e7


def other_inputs(inputs):
    """Not those that the probe has seen: the rows are reversed, and one more is added."""
    return {name: torch.cat([x.flip(0), x[:1]]) for name, x in inputs.items()}


def trained(model, inputs, gradients_of):
    model.zero_grad()
    torch.manual_seed(1)  # some models hide patches at random
    outputs = [x for x in floats_in(model(**inputs)) if x.numel()]
    sum(x.nan_to_num(0, 0, 0).sin().sum() for x in outputs).backward()
    found = {f"output {index}": x.nan_to_num(0, 0, 0) for index, x in enumerate(outputs)}
    return found | gradients_of(model)


def first_that_runs(reference):
    for inputs in candidate_inputs(reference):
        try:
            reference(**other_inputs(inputs))
        except Exception:
            continue
        return other_inputs(inputs)
    return None


def compare(mesh, reference, folder):
    """Return why the model is refused, or None after it has proved right."""
    inputs = first_that_runs(reference)
    if inputs is None:
        return UNTRIED
    if mesh.rank == 0:
        reference.save_pretrained(folder / "in")
    mesh.world.gather_objects(None)
    try:
        model = tpa.from_pretrained(folder / "in", mesh)
    except ValueError as error:
        return str(error)
    assert type(model) is type(reference)
    reference = type(model).from_pretrained(folder / "in")
    cut = [entry for entry in entries(model, ties=False) if entry.shard]
    assert sum(entry.tensor.numel() / torch.Size(entry.shape).numel() for entry in cut) < (
        1.5 / mesh.tp_size * len(cut)
    )

    actual = trained(model, inputs, tpa.full_gradients)
    FLOAT32.check(actual, lambda _: trained(reference, inputs, gradients))
    if model.can_generate():
        FLOAT32.check(
            generated_logits(model, inputs), lambda _: generated_logits(reference, inputs)
        )

    model.save_pretrained(folder / "out")
    if mesh.rank == 0:
        loaded, report = type(model).from_pretrained(folder / "out", output_loading_info=True)
        assert not any(report.values()), report
        before = reference.state_dict()
        assert all(torch.equal(x, before[name]) for name, x in loaded.state_dict().items())

    # With dropout on, the ranks must still be running one model.
    np.random.seed(0)  # by which the audio models hide frames
    outputs = [x.detach().nan_to_num(0, 0, 0).sum() for x in floats_in(model.train()(**inputs))]
    assert len(set(mesh.tp.gather_objects(float(sum(outputs))))) == 1
    return None


def verdict(mesh, model_type, folder):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return compare(mesh, small_model(model_type), folder)


def why_refused(model_type, folder):
    """Return None if the architecture is right. One that is wrong fails an assertion."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    if any("backbone" in name for name in config_class.sub_configs) or "timm" in model_type:
        return UNTRIED  # its default config would ask the hub
    try:
        with torch.device("meta"):
            outline = usual_class(model_type).from_config(small_config(model_type))
    except Exception:
        return UNTRIED
    if is_llama_like(outline) or outline.num_parameters() > MOST_WEIGHTS:
        return UNTRIED
    try:
        block_roles(outline)  # most are refused here, which needs no ranks
    except ValueError as error:
        return str(error)
    first, *others = run_ranks(3, verdict, model_type, folder)
    assert others == [first, first], "the ranks must give the same verdict"
    return first


def listed_as_in_place():
    return set(re.findall(r"```text\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1].split())


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sampled(listed_as_in_place()))
def test_an_architecture_in_the_manual_is_right(model_type, tmp_path):
    assert why_refused(model_type, tmp_path) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", sorted(ALL_TYPES - listed_in_the_manual() - listed_as_in_place())
)
def test_any_other_architecture_is_right_or_refused_by_name(model_type, tmp_path):
    reason = why_refused(model_type, tmp_path)
    assert reason in (None, UNTRIED) or re.search("not supported|exceed", reason), reason


if __name__ == "__main__":
    from tests.hf import test_sweep_in_place

    others = sorted(ALL_TYPES - listed_in_the_manual())
    print_those_that_are_right(others, test_sweep_in_place.why_refused)
