"""GRPO on fixed completions, against TRL's own trainer in one process."""

from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import transformers

from tests.launch.test_architectures import saved
from tests.models import close
from tests.ranks import run_ranks
from tests.recent import multimodal_model
from tests.trl.grpo import make_trainer, weights_of
from tests.trl.runs import history_of

pytestmark = pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo"]
# Plain SGD makes the weights show the gradients. The second step is off policy.
SGD = {"optim": "sgd", "learning_rate": 0.1, "num_iterations": 2, "beta": 0.1}
RUNS = {name: SGD | {"loss_type": name} for name in LOSS_TYPES} | {
    "LoRA": {"lora": True, "beta": 0.1, "max_steps": 3},
    "sequences": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    "masked": {"mask_truncated_completions": True, "scale_rewards": "batch"},
    "moving reference": {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1},
}
# These are means of, or extremes over, each micro-batch of all replicas.
BY_MICRO_BATCH = ("clip_ratio", "entropy", "kl", "vespo/", "cispo_")


def fixed_completions(first_row, end_token):
    def complete(prompt_ids, images, num_generations):
        completions = []
        for row, prompt in enumerate(prompt_ids, first_row * len(prompt_ids)):
            generator = torch.Generator().manual_seed(sum(prompt) + row)
            ids = torch.randint(66, 92, (1 + row % 6,), generator=generator).tolist()
            completions.append(ids + [end_token] * (row % 5 > 2))
        return completions, None, None

    return complete


def train(mesh, folder, output, runs, own=True):
    from trl.trainer import grpo_trainer

    found = {}
    for name, options in runs.items():
        trainer = make_trainer(mesh, folder, output, own=own, **options)
        trainer._generate_single_turn = fixed_completions(mesh.dp_rank, trainer.eos_token_ids[0])
        # Without TRL's shuffle, replicas have the micro-batches that one process takes in turn.
        with mock.patch.multiple(
            grpo_trainer,
            shuffle_sequence_dict=lambda batch: batch,
            permute_sequence_dict=lambda batch, order: batch,
        ):
            trainer.train()
        results = history_of(trainer) | weights_of(trainer)
        assert results["grad_norm"].min() > 1e-3, name
        assert mesh.tp_size == 1 or len(trainer.model.lm_head.weight) < 258
        found |= {(name, key): value for key, value in results.items()}
    return found


def assert_same(found, expected, dp):
    if dp > 1:
        expected = {key: x for key, x in expected.items() if not key[1].startswith(BY_MICRO_BATCH)}
        found = {key: found[key] for key in expected}
    close(found, expected)


@pytest.fixture(scope="module")
def expected(offline_folder, tmp_path_factory):
    return run_ranks(1, train, offline_folder, tmp_path_factory.mktemp("one"), RUNS, False)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("tp", "dp"), [(3, 1), (2, 2)])
def test_losses_gradients_and_metrics_are_trls_for_each_loss_type(
    tp, dp, expected, offline_folder, tmp_path
):
    assert expected["grpo", "clip_ratio/region_mean"][1] > 0
    found = run_ranks(tp * dp, train, offline_folder, tmp_path, RUNS, tp=tp)[-1]
    assert_same(found, expected, dp)


@pytest.mark.slow
@pytest.mark.parametrize(("tp", "cp", "dp", "stage"), [(2, 1, 2, 1), (1, 1, 2, 2), (1, 2, 1, None)])
def test_zero_and_context_parallelism_match(tp, cp, dp, stage, expected, offline_folder, tmp_path):
    extra = {"deepspeed": {"zero_optimization": {"stage": stage}}} if stage else {}
    runs = {name: RUNS[name] | extra for name in ("LoRA", "moving reference")}
    found = run_ranks(tp * cp * dp, train, offline_folder, tmp_path, runs, tp=tp, cp=cp)[-1]
    assert_same(found, {key: x for key, x in expected.items() if key[0] in runs}, dp)


@pytest.mark.slow
def test_the_balancing_loss_of_experts_is_trls(offline_folder, tmp_path):
    saved("qwen3_moe", tmp_path / "model", offline_folder)
    arguments = tmp_path / "model", tmp_path, {"experts": SGD | {"router_aux_loss_coef": 0.5}}
    expected = run_ranks(1, train, *arguments, False)[0]
    assert expected["experts", "aux_loss"].min() > 1
    close(run_ranks(2, train, *arguments)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("gemma4", marks=pytest.mark.exhaustive)])
def test_a_model_that_could_see_images_trains_on_text_as_in_trl(name, offline_folder, tmp_path):
    sizes = {"vocab_size": 300, "vocab_size_per_layer_input": 300}
    multimodal_model(name, **sizes).save_pretrained(tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(offline_folder).save_pretrained(tmp_path / "model")
    arguments = tmp_path / "model", tmp_path
    with_unused_tower = SGD | {"ddp_find_unused_parameters": True}  # which ours need not be told
    expected = run_ranks(1, train, *arguments, {name: with_unused_tower}, False)[0]
    assert_same(run_ranks(4, train, *arguments, {name: SGD}, tp=2)[0], expected, dp=2)
