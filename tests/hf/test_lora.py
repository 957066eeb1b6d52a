from functools import cache, partial
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, DynamicCache

import tp_attention as tpa
from tests.models import close, left_padded, model_pair, tiny_model, tokens
from tests.ranks import run_ranks, traced
from tests.targets import cases, slow_unless
from tests.test_zero import configured, fit_engine, start
from tests.training import OwnModel, adam, assert_trained_alike, fit
from tp_attention.hf.compat import CACHE

peft = pytest.importorskip("peft")


def config(**changes):
    options = {
        "r": 4,
        "target_modules": "all-linear",
        "init_lora_weights": False,
        "task_type": "CAUSAL_LM",
    }
    return peft.LoraConfig(**options | changes)


def base(family):
    if family == "tied":
        return tiny_model("gemma2", (6, 1), tie_word_embeddings=True)
    return OwnModel() if family == "own" else tiny_model(family, (6, 1))


def adapt(get_peft_model, model, family):
    """Both sides start from the same factors, whatever order they draw them in."""
    own = {"target_modules": ["k_proj", "out_proj", "up", "down"], "task_type": None}
    changes = {"own": own, "tied": {"modules_to_save": ["embed_tokens", "lm_head"]}}
    model = get_peft_model(model, config(**changes.get(family, {"rank_pattern": {"o_proj": 2}})))
    if get_peft_model is tpa.get_peft_model:
        tpa.load_full_state_dict(
            model, adapt(peft.get_peft_model, base(family), family).state_dict()
        )
    return model


@cache
def one_process(family, dtype=None):
    model = adapt(peft.get_peft_model, base(family), family)
    return fit(model, adam(model), range(5), dtype=dtype), dict(model.state_dict())


def trained(mesh, target, folder, family, wrapper, split):
    model = adapt(tpa.get_peft_model, tpa.parallelize(base(family), mesh, split), family)
    model.save_pretrained(folder)  # all this while it is still on the CPU
    if wrapper == "zero":
        history = fit_engine(start(mesh, model, configured(3)), range(5), mesh)
    else:
        wrapped = tpa.data_parallel(model.to(mesh.device), mesh, shard=wrapper == "fsdp")
        history = fit(wrapped, adam(wrapped), range(5), mesh, dtype=target.dtype)
    model.save_pretrained(folder)
    return history


@cases(
    "ranks wrapper family split",
    slow_unless(
        [
            (4, "ddp", "own", False),
            (4, "ddp", "tied", True),
            (4, "fsdp", "phi3", True),
            (4, "zero", "llama", False),
        ],
        [
            (4, w, *model)
            for w in ("ddp", "fsdp", "zero")
            for model in [("llama", False), ("phi3", True), ("own", False), ("tied", True)]
        ],
    ),
    gpu=[(1, "ddp", "llama", False), (1, "ddp", "tied", False)],
    gpu_bfloat16=[(2, "ddp", "phi3", True)],
)
def test_training_matches_one_process_and_plain_peft_loads_the_adapter(
    target, ranks, wrapper, family, split, tmp_path
):
    if wrapper == "zero" and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    history = target.run(ranks, trained, tmp_path, family, wrapper, split, tp=min(ranks, 2))[0]
    state = dict(
        peft.PeftModel.from_pretrained(base(family), tmp_path, torch_device="cpu").state_dict()
    )
    initial = adapt(peft.get_peft_model, base(family), family).state_dict()
    assert_trained_alike(target, (history, state), partial(one_process, family), initial)


def loaded(mesh, folder, family):
    model, ids = tpa.parallelize(base(family), mesh), tokens(1, 6)
    with torch.no_grad(), traced() as plain:
        model(ids)
    model = tpa.load_adapter(model, folder)
    with torch.no_grad(), traced() as adapted:
        logits = model(ids).logits
    assert adapted == plain and not model.training
    out = model.generate(ids, max_new_tokens=5, past_key_values=tpa.ShardedCache(model, 11))
    merged = model.merge_and_unload()
    close(merged(ids).logits, logits)
    merged.save_pretrained(folder / "merged")
    return logits, out, tpa.full_state_dict(merged)


@pytest.mark.parametrize("family", ["llama", "phi3", "tied"])
def test_a_plain_adapter_loads_costs_no_collective_generates_and_merges(family, tmp_path):
    reference = adapt(peft.get_peft_model, base(family), family).eval()
    for (
        name,
        parameter,
    ) in reference.named_parameters():  # as after training, the copies are no longer tied
        parameter.data += 0.1 * torch.randn_like(parameter) * ("modules_to_save" in name)
    reference.save_pretrained(tmp_path)
    logits, out, state = run_ranks(3, loaded, tmp_path, family)[0]
    close(logits, reference(tokens(1, 6)).logits)
    assert torch.equal(out, reference.generate(tokens(1, 6), max_new_tokens=5))
    close(state, dict(reference.merge_and_unload().state_dict()))
    close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged", attn_implementation="eager")(
            tokens(1, 6)
        ).logits,
        logits,
    )


def classifier(mesh, folder):
    options = {
        "task_type": "SEQ_CLS",
        "lora_dropout": 0.3,
        "bias": "all",
        "target_modules": ["k_proj", "down_proj"],
    }
    model = model_pair(mesh, heads=(6, 1), kind=AutoModelForSequenceClassification)[0]
    torch.manual_seed(mesh.rank)
    model = tpa.get_peft_model(model, config(**options)).train()
    model(**left_padded(), labels=torch.tensor([0, 1])).loss.backward()
    adam(model).step()
    model.save_pretrained(folder)
    again = tpa.load_adapter(
        model_pair(mesh, heads=(6, 1), kind=AutoModelForSequenceClassification)[0], folder
    )
    close(again(**left_padded()).logits, model.eval()(**left_padded()).logits)
    return again(**left_padded()).logits.detach()


def test_a_classifier_with_dropout_biases_and_its_own_head_round_trips(tmp_path):
    first, second = run_ranks(2, classifier, tmp_path)
    plain = peft.PeftModel.from_pretrained(
        tiny_model(heads=(6, 1), kind=AutoModelForSequenceClassification), tmp_path
    )
    close(first, plain(**left_padded()).logits)
    assert torch.equal(first, second)


def refusals(mesh):
    model, ids = tpa.parallelize(base("llama"), mesh), tokens(1, 4)
    for given, message in [
        (config(use_dora=True), "use_dora"),
        (config(init_lora_weights="pissa"), "pissa"),
        (config(target_modules=["lm_head"]), "lm_head"),
        (config(target_modules=["embed_tokens"]), "embed_tokens"),
        (config(modules_to_save=["o_proj"]), "modules_to_save"),
        (peft.IA3Config(), "IA3Config"),
    ]:
        with pytest.raises(ValueError, match=message):
            tpa.get_peft_model(model, given)
    prefix = DynamicCache()
    prefix.update(*torch.zeros(2, 1, 1, 3, 8, requires_grad=True), 0)
    with pytest.raises(ValueError, match="prefix tuning"):
        model.train()(ids, **{CACHE: prefix})
    for inner in (model, tpa.parallelize(base("llama"), mesh).model):
        with pytest.raises(ValueError, match=r"tpa\.get_peft_model"):
            peft.get_peft_model(inner, config(task_type=None))(ids)
    with pytest.raises(ValueError, match="adapters after"):
        tpa.parallelize(peft.get_peft_model(base("llama"), config()), mesh)


def test_what_cannot_be_sharded_is_refused_and_so_is_pefts_own_call():
    run_ranks(2, refusals)
