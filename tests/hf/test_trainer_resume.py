"""`tpa.Trainer` goes on from transformers' own checkpoints, and from the same row in any layout."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
import transformers
from torch.utils.data import IterableDataset

import tp_attention as tpa
from tests.architectures import small_config, small_model
from tests.hf.test_trainer import ROWS, collate, needs_deepspeed
from tests.models import close, tiny_model
from tests.ranks import run_ranks
from tests.targets import Slow, cases
from tests.training import OwnModel

pytestmark = pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Untied(OwnModel):
    def __init__(self):
        super().__init__()
        self.head.weight = torch.nn.Parameter(self.head.weight.detach().clone())
        self.layers = self.layers[1:]

    def forward(self, input_ids, labels, attention_mask):
        return super().forward(input_ids, labels, 10)


def build(mesh, kind):
    """Sharded, unless `mesh` is None."""
    family, _, extra = kind.partition(" ")
    if family == "own":
        return tpa.parallelize(Untied(), mesh) if mesh else Untied()
    model = small_model(small_config(family)) if family == "qwen3_moe" else tiny_model(family)
    model = tpa.parallelize(model, mesh) if mesh else model
    if extra != "lora":
        return model
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    return (tpa if mesh else peft).get_peft_model(model, config)


def train(mesh, folder, kind="llama", is_ours=True, resume=None, rows=ROWS[:22], **changes):
    options = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2 // mesh.dp_size,
        "max_steps": 5,
        "save_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "use_cpu": mesh.device.type == "cpu",
        "disable_tqdm": True,
        "optim": "adafactor" if kind.endswith("adafactor") else "adamw_torch",
    }
    model = build(mesh if is_ours else None, kind)
    arguments = transformers.TrainingArguments(str(folder), **options | changes)
    trainer_class = tpa.Trainer if is_ours else transformers.Trainer
    trainer = trainer_class(model, arguments, collate, rows)
    trainer.train(str(resume) if resume else None)
    return tpa.full_state_dict(model) | {"flos": torch.tensor(trainer.state.total_flos)}


def on_target(mesh, target, *args):
    return train(mesh, *args)


@cases(
    "kind ranks",
    [
        ("phi3", 2),
        Slow(("qwen3_moe", 2)),
        ("phi3 lora", 3),
        ("qwen3 adafactor", 2),
        Slow(("own", 2)),
    ],
    gpu_float32=[("phi3", 2)],
)
def test_a_checkpoint_of_transformers_own_trainer_goes_on_as_it_would_there(
    target, kind, ranks, tmp_path
):
    expected = run_ranks(1, train, tmp_path / "theirs", kind, False)[0]
    checkpoint = tmp_path / "theirs" / "checkpoint-2"
    found = target.run(ranks, on_target, tmp_path / "ours", kind, True, checkpoint)[-1]
    close(found, expected, 2e-4)


def with_other_steps(mesh, folder, source, rows):
    for checkpoint in source:
        with pytest.raises(ValueError, match="another number of rows in a step"):
            train(mesh, folder, resume=checkpoint, rows=rows, gradient_accumulation_steps=2)
    same = {}
    if isinstance(rows, Stream):
        same = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 1}
    return [train(mesh, folder, resume=checkpoint, rows=rows, **same) for checkpoint in source]


@pytest.mark.parametrize("rows", [ROWS[:21], Stream(ROWS)], ids=["list", "stream"])
def test_at_another_dp_it_goes_on_from_the_same_row_or_refuses(rows, tmp_path):
    expected = run_ranks(1, train, tmp_path / "theirs", "llama", False, None, rows)[0]
    run_ranks(1, train, tmp_path / "ours", "llama", True, None, rows)
    sources = [tmp_path / name / "checkpoint-2" for name in ("theirs", "ours")]
    del expected["flos"]  # it counts the padding
    for found in run_ranks(2, with_other_steps, tmp_path / "next", sources, rows, tp=1)[0]:
        close({name: found[name] for name in expected}, expected)


def with_another_optimizer(mesh, folder):
    with pytest.raises(ValueError, match=r"optimizer\.pt: its optimizer is of another kind"):
        train(mesh, folder / "ours", resume=folder / "checkpoint-2", optim="sgd")


def test_the_state_of_another_optimizer_is_refused(tmp_path):
    run_ranks(1, partial(train, max_steps=2), tmp_path, "llama", False)
    run_ranks(2, with_another_optimizer, tmp_path)


def test_neftunes_noise_and_the_count_of_operations_are_one_devices_under_cp(tmp_path):
    noisy = partial(train, neftune_noise_alpha=5.0, max_steps=1)
    expected = run_ranks(1, noisy, tmp_path, "llama", False)[0]
    close(run_ranks(2, noisy, tmp_path / "ours", tp=1, cp=2)[0], expected)


def predicted(mesh, folder, workers):
    import datasets

    rows = [{"input_ids": row["input_ids"][:5]} for row in ROWS[:11]]
    in_files = datasets.Dataset.from_list(rows).to_iterable_dataset(3).with_format("torch")
    arguments = transformers.TrainingArguments(
        str(folder), per_device_eval_batch_size=2, use_cpu=True, dataloader_num_workers=workers
    )
    trainer = tpa.Trainer(tpa.parallelize(tiny_model(use_cache=False), mesh), arguments, collate)
    expected = trainer.predict(rows)
    for stream in (Stream(rows), in_files):
        found = trainer.predict(stream)
        assert found.label_ids.tolist() == [row["input_ids"].tolist() for row in rows]
        assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"])


@pytest.mark.skipif(not find_spec("datasets"), reason="needs datasets")
@pytest.mark.parametrize(
    ("tp", "dp", "workers"),
    [
        (1, 2, 0),
        pytest.param(2, 1, 0, marks=pytest.mark.slow),
        pytest.param(1, 3, 2, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
def test_a_streamed_set_is_evaluated_as_a_list_is(tp, dp, workers, tmp_path):
    run_ranks(tp * dp, predicted, tmp_path, workers, tp=tp)


@needs_deepspeed
@pytest.mark.parametrize(
    "stage", [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(0, marks=pytest.mark.slow)]
)
def test_under_zero_a_lora_checkpoint_holds_no_frozen_weight_and_resumes(stage, tmp_path):
    config = {"zero_optimization": {"stage": stage, "reduce_bucket_size": 3000}}
    under_zero = partial(train, kind="qwen3 lora", deepspeed=config)
    expected = run_ranks(2, under_zero, tmp_path)[0]
    files = list(tmp_path.glob("checkpoint-2/*/*model_states.pt"))
    assert len(files) == 2
    for file in files:
        saved = torch.load(file, weights_only=False)
        assert all("lora_" in name for name in saved["module"])
        assert not saved["frozen_param_fragments"]
    resuming = partial(under_zero, resume=tmp_path / "checkpoint-2")
    close(run_ranks(2, resuming, tmp_path / "again")[0], expected)


def with_two_schedules(mesh, folder):
    scheduler = {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}
    config = {"scheduler": scheduler, "zero_optimization": {}}
    with pytest.raises(ValueError, match=r"lr_scheduler_type is cosine.*WarmupLR"):
        train(mesh, folder, deepspeed=config, lr_scheduler_type="cosine")


@needs_deepspeed
def test_a_schedule_that_deepspeeds_config_would_overrule_is_refused(tmp_path):
    run_ranks(2, with_two_schedules, tmp_path)
