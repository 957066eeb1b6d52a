"""Our TRL trainers against TRL's own in one process."""

from importlib.util import find_spec

import pytest
import torch
import transformers

import tp_attention as tpa
from tests.launch.test_architectures import saved
from tests.models import close
from tests.ranks import run_ranks
from tests.trl.runs import SHORT_RUN, history_of

pytestmark = pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
WORDS = ["sky", "blue sea", "a", "green grass grows", "why", "no, not so"]
PAIRS = [(WORDS[n % 6] + "?" * (n % 4), WORDS[n % 5], WORDS[(n + 2) % 6] + "!") for n in range(16)]
ZERO = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
RUNS = {
    "SFT": {},
    "SFT packed": {"packing": True, "max_length": 32},
    "SFT LoRA": {},
    "DPO": {"use_weighting": True},
    "DPO LoRA": {"precompute_ref_log_probs": True},
}


def make_trainer(mesh, folder, output, name, extra):
    """Ours on several ranks, and TRL's own on one."""
    import datasets
    import peft
    import trl

    from tp_attention import trl as ours

    kind = name[:3]
    if mesh.size > 1:
        model = tpa.from_pretrained(folder, mesh)
        trainer_class = getattr(ours, f"{kind}Trainer")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        trainer_class = getattr(trl, f"{kind}Trainer")
    columns = ("prompt", "chosen", "rejected") if kind == "DPO" else ("prompt", "completion")
    rows = datasets.Dataset.from_list([dict(zip(columns, pair, strict=False)) for pair in PAIRS])
    arguments = getattr(trl, f"{kind}Config")(
        str(output),
        max_steps=3,
        per_device_train_batch_size=2 // mesh.dp_size,
        gradient_accumulation_steps=2,
        **SHORT_RUN,
        **RUNS[name] | extra,
    )
    return trainer_class(
        model,
        args=arguments,
        train_dataset=rows,
        eval_dataset=rows.select(range(4)),
        peft_config=peft.LoraConfig(r=2, target_modules="all-linear") if "LoRA" in name else None,
    )


def train(mesh, folder, output, names, extra=None):
    histories = {}
    for name in names:
        trainer = make_trainer(mesh, folder, output, name, extra or {})
        trainer.train()
        histories |= {f"{name} {key}": values for key, values in history_of(trainer).items()}
        if name.startswith("DPO"):
            # Before the first update the rewards are equal in theory, and rounding picks a winner.
            assert histories[f"{name} rewards/margins"][0].abs() < 1e-5
            histories[f"{name} rewards/accuracies"] = histories[f"{name} rewards/accuracies"][1:]
        histories[f"{name} evaluation"] = torch.tensor(trainer.evaluate()["eval_loss"])
        model = trainer.model
        assert mesh.tp_size == 1 or len(model.lm_head.weight) < model.config.vocab_size
    return histories


@pytest.fixture(scope="module")
def expected(offline_folder, tmp_path_factory):
    return run_ranks(1, train, offline_folder, tmp_path_factory.mktemp("one"), RUNS)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tp", "cp", "dp", "extra"),
    [
        (3, 1, 1, None),
        pytest.param(2, 1, 2, None, marks=pytest.mark.exhaustive),
        (2, 1, 2, {"deepspeed": ZERO}),
        (1, 2, 1, None),
    ],
    ids=str,
)
def test_losses_gradient_norms_and_metrics_match_one_process(
    tp, cp, dp, extra, expected, offline_folder, tmp_path
):
    found = run_ranks(tp * cp * dp, train, offline_folder, tmp_path, RUNS, extra, tp=tp, cp=cp)[-1]
    if dp > 1:  # TRL counts the padding there, which depends on the rows that share a device
        found["SFT packed num_tokens"] = expected["SFT packed num_tokens"]
    close(found, expected)


@pytest.mark.slow
def test_the_balancing_loss_of_experts_matches_one_process(offline_folder, tmp_path):
    saved("qwen3_moe", tmp_path / "model", offline_folder)
    arguments = tmp_path / "model", tmp_path, ["SFT", "DPO"], {"router_aux_loss_coef": 0.5}
    expected = run_ranks(1, train, *arguments)[0]
    assert expected["SFT aux_loss"].min() > 1
    close(run_ranks(3, train, *arguments)[0], expected)


def precomputed(mesh, folder, data):
    import datasets
    import trl

    from tp_attention.trl import DPOTrainer

    found = []
    for factor in (1, 3):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        model.lm_head.weight.data[-8:] *= factor  # which only the last rank holds
        arguments = trl.DPOConfig(
            str(data / "run"), precompute_ref_log_probs=True, use_cpu=True, bf16=False
        )
        rows = datasets.load_from_disk(data / "rows")
        trainer = DPOTrainer(tpa.parallelize(model, mesh), args=arguments, train_dataset=rows)
        found.append(torch.tensor(list(trainer.train_dataset["ref_chosen_logps"])))
    assert not torch.equal(*found)
    return dict(enumerate(found))


def test_precomputed_log_probabilities_are_never_another_models(offline_folder, tmp_path):
    import datasets

    rows = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS[:4]]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "rows")
    found = run_ranks(2, precomputed, offline_folder, tmp_path)[0]
    close(found, run_ranks(1, precomputed, offline_folder, tmp_path)[0])


def refusals(mesh, folder):
    import trl

    from tp_attention import trl as ours

    for base in (trl.SFTTrainer, trl.KTOTrainer):
        with pytest.raises(TypeError, match=f"{base.__name__}.*tp_attention.trl"):
            type("Mixed", (base, tpa.Trainer), {})(tpa.from_pretrained(folder, mesh))
    with pytest.raises(ValueError, match="from_pretrained, not str"):
        type("Own", (ours.SFTTrainer,), {})(str(folder))
    del trl.DPOTrainer._precompute_ref_logps
    with pytest.raises(ImportError, match=r"trl .* has no DPOTrainer\._precompute_ref_logps"):
        ours.DPOTrainer(tpa.from_pretrained(folder, mesh))


def test_trls_own_trainers_a_models_name_and_a_trl_that_lacks_a_method_are_refused(offline_folder):
    run_ranks(1, refusals, offline_folder)
