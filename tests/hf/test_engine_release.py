"""An `Engine` beside training: on a PEFT model, and giving its pool back."""

import copy
import gc
import weakref

import pytest
import torch

import tp_attention as tpa
from tests.models import tiny_model
from tests.targets import cases

peft = pytest.importorskip("peft")
PROMPT = [5, 9, 2, 7]


def greedy(model):
    out = model.generate(input_ids=torch.tensor([PROMPT]), max_new_tokens=4, do_sample=False)
    return out[0, len(PROMPT) :].tolist()


def with_adapter(mesh, target, folder):
    reference = peft.PeftModel.from_pretrained(tiny_model(), folder)
    model = tpa.load_adapter(tpa.parallelize(target.put(tiny_model()), mesh), folder)
    engine = tpa.Engine(model, max_tokens=64)
    tuned = greedy(reference)
    assert engine.generate([PROMPT], 4)[0].token_ids == tuned
    with model.disable_adapter():
        assert engine.generate([PROMPT], 4)[0].token_ids == greedy(tiny_model()) != tuned

    size = engine.nbytes
    memory = weakref.ref(engine._passes.store.layers[0].tensors[0])
    gc.disable()  # the memory must be back at once
    try:
        engine.release()
        assert engine.nbytes == 0 and memory() is None
    finally:
        gc.enable()
    engine.release()
    before = engine.prefilled_tokens
    assert engine.generate([PROMPT], 4)[0].token_ids == tuned
    assert (engine.nbytes, engine.prefilled_tokens - before) == (size, len(PROMPT))


@cases("ranks", [3], gpu_float32=[1])
def test_it_runs_a_peft_model_and_makes_a_released_pool_again(target, ranks, tmp_path):
    lora = peft.LoraConfig(r=2, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(tiny_model()), lora).save_pretrained(tmp_path)
    target.run(ranks, with_adapter, tmp_path)


def test_a_learned_prompt_is_refused():
    model = tpa.parallelize(tiny_model(), tpa.Mesh())
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="learned prompt"):
        tpa.Engine(peft.get_peft_model(model, config))
