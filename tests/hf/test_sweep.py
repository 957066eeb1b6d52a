"""Every causal LM in transformers. `python -m tests.hf.test_sweep` prints the manual's list."""

import re
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

import tp_attention as tpa
from tests.architectures import small_config, small_model
from tests.models import assert_generates, close, gradients, left_padded, tokens
from tests.ranks import run_ranks
from tests.targets import Target, sampled
from tp_attention.hf.architectures.checks import is_llama_like
from tp_attention.hf.architectures.multimodal import WRAPPERS

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"
UNBUILDABLE = "transformers cannot build it from its defaults"
IN_PLACE = "it is not laid out like Llama, and so is the other sweep's"
FLOAT32 = Target(dtype=torch.float32)


def outline(model_type):
    """Return it without weights, and whether it is small. It is None if nothing builds."""
    for make in (small_config, transformers.AutoConfig.for_model):
        try:
            with torch.device("meta"):
                return AutoModelForCausalLM.from_config(make(model_type)), make is small_config
        except Exception:
            continue
    return None, False


def verdict(mesh, model_type, folder):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, is_small = outline(model_type)
    if model is None:
        return UNBUILDABLE
    if model_type not in WRAPPERS and not is_llama_like(model):
        return IN_PLACE
    try:
        if model_type not in listed_in_the_manual():  # loading it will probe it
            tpa.parallelize(model.to("meta"), mesh)
    except ValueError as error:
        return str(error)
    assert is_small, "it is admitted, and this test needs a small config for it"
    compare(mesh, small_model(small_config(model_type)), folder)
    return None


def compare(mesh, reference, folder):
    if mesh.rank == 0:
        reference.save_pretrained(folder / "in")
    mesh.world.gather_objects(None)
    model = tpa.from_pretrained(folder / "in", mesh)
    is_whole = type(model) is type(reference)  # and not the text model of a multimodal one
    size, whole = (sum(p.numel() for p in m.parameters()) for m in (model, reference))
    assert size < 0.6 * whole

    def trained(model, gradients_of):
        ids = tokens(2, 21)
        out = model(ids, labels=ids)
        out.loss.backward()
        return {"logits": out.logits, "loss": out.loss} | (gradients_of(model) if is_whole else {})

    FLOAT32.check(trained(model, tpa.full_gradients), lambda _: trained(reference, gradients))
    for cache in (None, tpa.ShardedCache(model, 24, 2)):
        assert_generates(FLOAT32, model, reference, left_padded(19), 3, cache, do_sample=False)
    prompts = [tokens(1, length)[0].tolist() for length in (19, 11)]
    for prompt, completion in zip(prompts, tpa.Engine(model, 64).generate(prompts, 3), strict=True):
        logits = reference(torch.tensor([prompt + completion.token_ids])).logits[
            0, len(prompt) - 1 : -1
        ]
        close(torch.tensor(completion.logprobs), logits.log_softmax(1).amax(1), 1e-4)
    model.save_pretrained(folder / "out")
    if mesh.rank == 0:
        loaded, report = type(model).from_pretrained(folder / "out", output_loading_info=True)
        before, after = (load_file(folder / name / "model.safetensors") for name in ("in", "out"))
        if before.keys() != after.keys():
            before, after = (reference if is_whole else loaded).state_dict(), loaded.state_dict()
        assert not any(report.values()) and all(
            torch.equal(x, before[name]) for name, x in after.items()
        ), report


def why_refused(model_type, folder):
    """Return None if the architecture is right. One that is wrong fails an assertion."""
    first, *others = run_ranks(3, verdict, model_type, folder)
    assert others == [first, first], "the ranks must give the same verdict"
    return first


def listed_in_the_manual():
    return set(re.search(r"```text\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1].split())


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sampled(listed_in_the_manual()))
def test_an_architecture_in_the_manual_is_right(model_type, tmp_path):
    assert why_refused(model_type, tmp_path) is None


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(CAUSAL.keys() - listed_in_the_manual()))
def test_any_other_architecture_is_right_or_refused_by_name(model_type, tmp_path):
    reason = why_refused(model_type, tmp_path)
    assert reason in (None, UNBUILDABLE, IN_PLACE) or "not supported" in reason, reason


def print_those_that_are_right(model_types, why_refused):
    """Print the manual's list, of these types or of the command's arguments."""
    taken = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or model_types:
            reason = why_refused(name, Path(scratch, name))
            if reason:
                print(f"{name}: {reason}", file=sys.stderr)
            else:
                taken.append(name)
    print(textwrap.fill(" ".join(taken), 100))


if __name__ == "__main__":
    from tests.hf import test_sweep

    print_those_that_are_right(CAUSAL, test_sweep.why_refused)
