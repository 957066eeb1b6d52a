"""Context parallelism under each wrapper, against one process."""

from functools import partial
from importlib.util import find_spec

import pytest

import tp_attention as tpa
from tests import test_zero
from tests.hf import test_trainer
from tests.models import close, model_pair, tokens
from tests.parallel import test_checkpoint, test_training
from tests.ranks import run_ranks
from tests.targets import CPU, Slow, cases
from tests.training import assert_trained_alike
from tp_attention.hf.compat import enable_recomputation
from tp_attention.parallel.layers import recompute

slow = partial(pytest.param, marks=pytest.mark.slow)
needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")


@cases(
    "tp cp dp fsdp split",
    [
        (1, 2, 2, False, False),
        (2, 2, 1, True, True),
        Slow((1, 3, 2, True, False)),
        Slow((2, 2, 2, False, True)),
    ],
    gpu=[(1, 2, 1, True, False)],
)
def test_clipped_steps_under_ddp_and_fsdp2_match(target, tp, cp, dp, fsdp, split):
    initial = test_training.build("qwen3").state_dict()
    for found in target.run(
        tp * cp * dp, test_training.sharded, "qwen3", fsdp, split, 2, tp=tp, cp=cp
    ):
        assert_trained_alike(target, found, partial(test_training.one_process, "qwen3", 2), initial)


def in_pieces_under_zero(mesh, stage):
    recompute.PIECE["cpu"] = 2
    enable_recomputation(model := tpa.parallelize(test_zero.build((6, 1)), mesh, mesh.tp_size > 1))
    config = test_zero.configured(stage, {"train_batch_size": 3 * mesh.dp_size})
    with pytest.raises(ValueError, match="training_data"):
        tpa.initialize_deepspeed(model=model, config=config, training_data=[0])
    engine = test_zero.start(mesh, model, config)
    return test_zero.fit_engine(engine, range(5), mesh), tpa.full_state_dict(engine)


@needs_deepspeed
@pytest.mark.parametrize(("stage", "tp"), [slow(0, 1), slow(1, 2), slow(2, 1), (3, 2), slow(3, 1)])
def test_clipped_steps_under_zero_match(stage, tp):
    for history, state in run_ranks(4, in_pieces_under_zero, stage, tp=tp, cp=2):
        close(history, test_zero.one_process((6, 1))[0])
        close(state, test_zero.one_process((6, 1))[1])


def unequal_replicas(mesh):
    recompute.PIECE["cpu"] = 4
    (model, reference), rows = model_pair(mesh), [tokens(1, 5), tokens(1, 23)]
    enable_recomputation(model)
    config = test_zero.configured(3, {"gradient_accumulation_steps": 1, "gradient_clipping": 0})
    engine = test_zero.start(mesh, model, config)
    optimizer = test_zero.adam(reference)
    for _ in range(3):
        engine.backward(engine(rows[mesh.dp_rank], labels=rows[mesh.dp_rank]).loss)
        engine.step()
        sum(reference(ids, labels=ids).loss / 2 for ids in rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    close(tpa.full_state_dict(engine), dict(reference.state_dict()))


@needs_deepspeed
@pytest.mark.slow
def test_under_zero_3_replicas_may_run_an_mlp_in_different_numbers_of_pieces():
    run_ranks(2, unequal_replicas, tp=1)


@pytest.mark.slow
def test_a_checkpoint_moves_between_layouts(tmp_path):
    unbroken = CPU.run(4, test_checkpoint.go_on, tmp_path, True, True, tp=1, cp=2)[0]
    for size, tp, cp, fsdp in [(1, 1, 1, False), (4, 2, 2, False), (3, 1, 3, True)]:
        history, state, _ = CPU.run(
            size, test_checkpoint.go_on, tmp_path, fsdp, False, tp=tp, cp=cp
        )[-1]
        close(history, unbroken[0])
        close(state, unbroken[1])


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("peft"), reason="needs PEFT")
@pytest.mark.parametrize(
    ("family", "wrapper"),
    [("phi3", "ddp"), ("tied", "fsdp"), pytest.param("tied", "zero", marks=needs_deepspeed)],
)
def test_lora_matches(family, wrapper, tmp_path):
    from tests.hf import test_lora

    history = CPU.run(4, test_lora.trained, tmp_path, family, wrapper, True, tp=2, cp=2)[-1]
    close(history, test_lora.one_process(family)[0])


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
@pytest.mark.parametrize("stage", [None, pytest.param(3, marks=needs_deepspeed)])
def test_trainer_matches(stage, tmp_path):
    expected = run_ranks(1, test_trainer.run, tmp_path / "one")[0]
    work = (
        (test_trainer.run, tmp_path)
        if stage is None
        else (test_trainer.under_zero, tmp_path, stage)
    )
    history, loss, counts, state = run_ranks(4, *work, tp=1, cp=2)[-1]
    close(
        {"history": history, "loss": loss} | state,
        {"history": expected[0], "loss": expected[1]} | expected[3],
    )
    assert counts == expected[2]
