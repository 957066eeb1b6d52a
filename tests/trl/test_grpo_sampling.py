"""What GRPO samples, how it calls reward functions, and what it refuses."""

import random
from importlib.util import find_spec
from itertools import chain

import pytest
import torch
import transformers

import tp_attention as tpa
from tests.models import close
from tests.ranks import run_ranks
from tests.targets import Slow, cases
from tests.trl.grpo import ROWS_IN_ROUND, checksum, make_trainer, weights_of
from tests.trl.runs import history_of

pytestmark = pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
DIFFERENCE = "sampling/sampling_logp_difference/max"
ZERO_2 = {"deepspeed": {"zero_optimization": {"stage": 2}}}


def recorded(mesh, folder, output, options, checkpoint=None):
    """Train, and return each round's completions over all replicas, the weights and the logs."""
    rounds = []

    def reward(completions, completion_ids, **_):
        rounds.append(completion_ids)
        return checksum(completions)

    trainer = make_trainer(mesh, folder, output, rewards=reward, **options)
    trainer.train(resume_from_checkpoint=checkpoint)
    assert bool(rounds) == (mesh.cp_tp.rank == 0)
    assert trainer._sampler._engine.nbytes == 0
    by_replica = filter(None, mesh.world.gather_objects(rounds))
    joined = [list(chain(*parts)) for parts in zip(*by_replica, strict=True)]
    return joined, weights_of(trainer), history_of(trainer)


def sampled(mesh, target, folder, output, options):
    return recorded(mesh, folder, output, options | {"bf16": target.is_narrow})


@cases(
    "ranks tp options",
    [
        (4, 2, {"lora": True, "beta": 0.1}),
        Slow((3, 3, {"top_k": 9, "min_p": 0.01, "repetition_penalty": 1.2, "num_iterations": 2})),
        Slow((4, 2, ZERO_2)),
    ],
    gpu=[(1, 1, {"max_completion_length": 3, "max_steps": 1})],
)
def test_samples_differ_are_the_same_in_any_layout_and_have_the_trainers_probabilities(
    target, ranks, tp, options, offline_folder, tmp_path
):
    arguments = offline_folder, tmp_path
    rounds, _, history = target.run(ranks, sampled, *arguments, options, tp=tp, apart=True)[0]
    assert 0 < history[DIFFERENCE].max() < (0.5 if target.is_narrow else 1e-4)
    completions = [tuple(ids) for each in rounds for ids in each]
    assert len(set(completions)) > 0.9 * len(completions) >= 0.9 * ROWS_IN_ROUND
    if ranks > 1:
        plain = {name: value for name, value in options.items() if name != "deepspeed"}
        assert run_ranks(1, recorded, *arguments, plain)[0][0] == rounds


def unchanging(mesh, folder, output):
    options = {"learning_rate": 0.0, "shuffle_dataset": False, "max_steps": 3}
    rounds, _, _ = recorded(mesh, folder, output, options)
    # The data has each prompt twice, so the first and the third round have the same.
    assert all(first != third for first, third in zip(rounds[0], rounds[2], strict=True))

    trainer = make_trainer(mesh, folder, output, **options | {"max_steps": 1})
    trainer.train()
    assert trainer._sampler.prefilled_tokens == len("the sky iswhygreen grass grows where")
    assert torch.tensor(trainer.evaluate()[f"eval_{DIFFERENCE}"]) < 1e-4


@pytest.mark.slow
def test_the_same_weights_and_prompts_get_other_samples_and_a_prompt_is_read_once(
    offline_folder, tmp_path
):
    run_ranks(1, unchanging, offline_folder, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "resumed_on"),
    [
        ({"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1}, (3, 3)),
        ({"lora": True, "beta": 0.1} | ZERO_2, (2, 1)),
    ],
)
def test_a_resumed_run_repeats_the_samples_and_the_weights(
    options, resumed_on, offline_folder, tmp_path
):
    options = options | {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    rounds, weights, _ = run_ranks(2, recorded, offline_folder, tmp_path, options, tp=1)[0]
    ranks, tp = resumed_on
    arguments = offline_folder, tmp_path / "again", options, str(tmp_path / "checkpoint-2")
    later_rounds, later_weights, _ = run_ranks(ranks, recorded, *arguments, tp=tp)[0]
    assert later_rounds == rounds[2:]
    close(later_weights, weights)


class OwnError(Exception):
    def __init__(self, first, second):  # which pickle cannot rebuild
        super().__init__(f"{first} and {second}")


def odd_rewards(mesh, folder, output):
    def noisy(completions, log_metric, log_extra, **_):
        log_metric("replica", mesh.dp_rank)
        log_extra("rank", [mesh.rank] * len(completions))
        return [random.SystemRandom().random() + float(torch.rand(())) for _ in completions]

    async def length(completions, **_):
        return [None if len(text) % 2 else len(text) for text in completions]

    kind = transformers.AutoModelForSequenceClassification
    torch.manual_seed(0)
    whole = kind.from_pretrained(folder, num_labels=1)
    if mesh.rank == 0:
        whole.save_pretrained(output / "judge")
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(output / "judge")
    mesh.world.gather_objects(None)
    sharded = tpa.from_pretrained(output / "judge", mesh)
    rewards = [noisy, sharded, length, whole]
    trainer = make_trainer(mesh, folder, output, rewards=rewards, log_completions=True)
    trainer.train()
    history = history_of(trainer)
    assert history["replica"].tolist() == [0.5, 0.5]
    assert list(trainer._logs["extra"]["rank"]) == [0] * 6 + [2] * 6
    close(history["rewards/judge/mean"], history[f"rewards/{folder.name}/mean"])

    failures = [(KeyError("answer"), KeyError, "answer"), (OwnError(1, 2), Exception, "1 and 2")]
    for error, kind, message in failures:

        def failing(completions, error=error, **_):
            if mesh.dp_rank == 1:
                raise error
            return checksum(completions)

        with pytest.raises(kind, match=message):
            make_trainer(mesh, folder, output, rewards=failing).train()
    return history["reward"].tolist(), history["grad_norm"].tolist()


@pytest.mark.slow
def test_all_ranks_get_a_reward_that_is_random_async_a_model_or_an_error(offline_folder, tmp_path):
    by_rank = run_ranks(4, odd_rewards, offline_folder, tmp_path, tp=2)
    assert by_rank == [by_rank[0]] * 4


def trained_adapter(mesh, folder, output):
    import peft

    model = tpa.from_pretrained(folder, mesh)
    model = tpa.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    if mesh.rank == 1:  # the other rank's shards are all zero
        model.get_base_model().model.layers[0].self_attn.q_proj.lora_B["default"].weight.data += 1
    trainer = make_trainer(mesh, folder, output, model=model, beta=0.1)
    trainer.train()
    first, second = history_of(trainer)["kl"]
    assert first < 1e-9 < 1e-6 < second


@pytest.mark.slow
def test_the_reference_of_a_trained_adapter_is_that_adapter(offline_folder, tmp_path):
    run_ranks(2, trained_adapter, offline_folder, tmp_path)


def settings(mesh, folder, output):
    import trl

    from tp_attention.trl import GRPOTrainer

    def sizes(**options):
        args = make_trainer(mesh, folder, output, **options).args
        return args.generation_batch_size, args.steps_per_generation

    assert sizes() == (12, 4)
    assert sizes(generation_batch_size=24) == (24, 8)
    assert sizes(steps_per_generation=8) == (24, 8)

    refused = {
        "use_vllm": {"use_vllm": True},
        "entropy_coef": {"entropy_coef": 0.1},
        "cast_lm_head_to_fp32": {"cast_lm_head_to_fp32": True},
        "typical_p in generation_kwargs": {"generation_kwargs": {"typical_p": 0.5}},
        "ZeRO-3": {"deepspeed": {"zero_optimization": {"stage": 3}}},
        "temperature above 0": {"temperature": 0.0},
        "3 × 1 × 2 completions": {"gradient_accumulation_steps": 2},
        "evaluation takes 2 × 1": {"eval_strategy": "steps", "per_device_eval_batch_size": 2},
    }
    for message, options in refused.items():
        with pytest.raises(ValueError, match=message):
            make_trainer(mesh, folder, output, **options)
    args = trl.GRPOConfig(str(output), use_cpu=True, bf16=False)
    with pytest.raises(ValueError, match="tools"):
        GRPOTrainer(tpa.from_pretrained(folder, mesh), checksum, args, tools=[checksum])
    with pytest.raises(ValueError, match="from_pretrained, not str"):
        GRPOTrainer(str(folder), checksum, args)


def test_a_round_is_counted_by_replica_and_what_we_lack_is_refused_by_name(
    offline_folder, tmp_path
):
    run_ranks(2, settings, offline_folder, tmp_path)
