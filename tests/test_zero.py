import argparse
import json
from functools import cache
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForCausalLM

import tp_attention as tpa
from tests.models import close, gradients, tiny_model
from tests.ranks import run_ranks
from tests.training import CLIP, MICRO_BATCHES, OwnModel, adam, fit, micro_batches

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 1}}
SLOW_0 = pytest.param(0, marks=pytest.mark.slow)
STAGES = [pytest.param(1, marks=pytest.mark.slow), 2, 3]


def build(kind):
    if kind == "own":
        return OwnModel()
    model = tiny_model("qwen3", kind, tie_word_embeddings=True)
    model.model.layers[0].mlp.up_proj.weight.requires_grad_(False)
    return model


def configured(stage, extra=None, **zero):
    sizes = {"stage3_param_persistence_threshold": 0, "reduce_bucket_size": 3000}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": CLIP,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage} | sizes | zero,
    }
    return config | (extra or {})


def start(mesh, model, config, optimizer=adam):
    zero = config["zero_optimization"] | {"allgather_bucket_size": 3000}
    config = config | {"zero_optimization": zero}
    engine, *_ = tpa.initialize_deepspeed(
        model=model.train(), mesh=mesh, config=config, optimizer=optimizer(model)
    )
    return engine


def fit_engine(engine, steps, mesh, after_backward=lambda: None):
    history = []
    for step in steps:
        total = 0
        for batch in micro_batches(step, mesh):
            loss = engine(**batch)["loss"]
            engine.backward(loss * mesh.dp_size * MICRO_BATCHES)
            if engine.is_gradient_accumulation_boundary():
                after_backward()
            engine.step()
            total += loss.detach()
        history.append([mesh.dp.all_reduce(total), float(engine.get_global_grad_norm())])
    return torch.tensor(history)


@cache
def one_process(kind):
    model = build(kind)
    return fit(model, adam(model), range(5)), dict(model.state_dict())


def five_steps(mesh, kind, config, split=False):
    engine = start(mesh, tpa.parallelize(build(kind), mesh, split), config)
    return fit_engine(engine, range(5), mesh), tpa.full_state_dict(engine)


@pytest.mark.parametrize(
    ("kind", "split"), [((6, 1), False), ((9, 3), True), ("own", False)], ids=str
)
@pytest.mark.parametrize("stage", [SLOW_0, *STAGES])
def test_five_clipped_steps_match_one_process(stage, kind, split):
    for history, state in run_ranks(4, five_steps, kind, configured(stage), split, tp=2):
        close(history, one_process(kind)[0])
        close(state, one_process(kind)[1])


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_an_offloaded_optimizer_matches_one_process(stage):
    config = configured(stage, offload_optimizer={"device": "cpu"})
    history, state = run_ranks(4, five_steps, (6, 1), config, tp=2)[0]
    close(history, one_process((6, 1))[0])
    close(state, one_process((6, 1))[1])


@pytest.mark.parametrize("heads", [(6, 1), pytest.param((9, 3), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("stage", [SLOW_0, *STAGES])
def test_bf16_is_within_one_percent(stage, heads):
    history, state = run_ranks(4, five_steps, heads, configured(stage, BF16), tp=2)[0]
    expected_history, expected = one_process(heads)
    assert (history / expected_history - 1).abs().max() < 0.01
    for name, value in expected.items():
        assert (state[name] - value).norm() < 0.01 * value.norm(), name


def allow_fp16():
    from deepspeed import get_accelerator

    # Only the processor's speed is in question: torch computes in float16 on any.
    type(get_accelerator()).is_fp16_supported = lambda _: True


def overflow(mesh, stage):
    allow_fp16()
    model = tpa.parallelize(build((6, 1)), mesh)
    faults = [torch.inf] if mesh.rank == 3 else []
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.register_hook(lambda grad: grad * faults.pop() if faults else grad)
    engine = start(mesh, model, configured(stage, FP16))
    before = tpa.full_state_dict(engine)
    for batch in micro_batches(0, mesh):
        engine.backward(engine(**batch).loss)
        engine.step()
    assert engine.skipped_steps == 1
    assert all(map(torch.equal, before.values(), tpa.full_state_dict(engine).values()))
    scale = engine.optimizer.loss_scale
    history = fit_engine(engine, range(3), mesh)
    assert engine.optimizer.loss_scale > scale  # so it has risen during one of these steps
    return history


@pytest.mark.parametrize("stage", [SLOW_0, *STAGES])
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all(stage):
    for history in run_ranks(4, overflow, stage, tp=2):
        assert (history / one_process((6, 1))[0][:3] - 1).abs().max() < 0.01


def unclipped_fp16(mesh, stage):
    allow_fp16()
    unclipped = {"gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    config = configured(stage, FP16 | unclipped)
    engine = start(mesh, tpa.parallelize(build((6, 1)), mesh), config, sgd)
    fit_engine(engine, range(3), mesh)
    assert engine.optimizer.loss_scale > 2**4
    return tpa.full_state_dict(engine)


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)


@pytest.mark.parametrize("stage", [SLOW_0, *STAGES])
def test_fp16_steps_keep_their_size_as_the_loss_scale_rises(stage):
    model = build((6, 1))
    weight = model.model.layers[0].self_attn.o_proj.weight
    initial = weight.detach().clone()
    fit(model, sgd(model), range(3), clip=torch.inf)
    actual = run_ranks(4, unclipped_fp16, stage, tp=2)[0]["model.layers.0.self_attn.o_proj.weight"]
    assert abs((actual - initial).norm() / (weight - initial).norm() - 1) < 0.01


def resume(mesh, folder, stage, saves):
    model = tpa.parallelize(tiny_model("phi3", attention_dropout=0.2), mesh)
    engine = start(mesh, model, configured(stage))
    torch.manual_seed(mesh.dp_rank + saves)
    if saves:
        fit_engine(engine, range(2), mesh)
        engine.save_checkpoint(folder, client_state={"mine": 1})
    elif mesh.tp_size == 2:
        assert engine.load_checkpoint(folder)[1]["mine"] == 1
    else:
        with pytest.raises(ValueError, match=r"saved at TP 2 x DP 2.*save_pretrained"):
            engine.load_checkpoint(folder)
        return None
    fit_engine(engine, range(2, 4), mesh)
    engine.save_pretrained(folder / "whole")
    assert engine.save_16bit_model(folder)
    return tpa.full_state_dict(engine)


@pytest.mark.parametrize("stage", [SLOW_0, *STAGES])
def test_a_checkpoint_resumes_exactly_at_its_layout_only_and_whole_weights_can_be_exported(
    stage, tmp_path
):
    unbroken = run_ranks(4, resume, tmp_path, stage, True, tp=2)[0]
    resumed = run_ranks(4, resume, tmp_path, stage, False, tp=2)[0]
    assert all(torch.equal(unbroken[name], resumed[name]) for name in unbroken)
    close(dict(AutoModelForCausalLM.from_pretrained(tmp_path / "whole").state_dict()), unbroken)
    close(torch.load(tmp_path / "pytorch_model.bin"), unbroken)
    run_ranks(2, resume, tmp_path, stage, False, tp=1)


def helpers(mesh, folder, stage):
    model = tpa.parallelize(build((6, 1)), mesh)
    reference = build((6, 1)).train()
    for parameter in model.parameters():
        parameter.data.zero_()
    engine = start(mesh, model, configured(stage))
    tpa.load_full_state_dict(engine, reference.state_dict())
    tpa.save_checkpoint(folder, engine)
    doubled = {name: 2 * value for name, value in reference.state_dict().items()}
    tpa.load_full_state_dict(engine, doubled)
    tpa.load_checkpoint(folder, engine)
    sum(reference(**batch).loss for batch in micro_batches(0)).backward()
    fit_engine(engine, [0], mesh, lambda: close(tpa.full_gradients(engine), gradients(reference)))
    fit_engine(engine, range(1, 5), mesh)
    with pytest.raises(ValueError, match="gradient_clipping"):
        tpa.clip_grad_norm_(engine, 1.0)
    with pytest.raises(ValueError, match=r"engine\.save_checkpoint"):
        tpa.save_checkpoint(folder, engine, engine.optimizer)
    return tpa.full_state_dict(engine)


@pytest.mark.parametrize("stage", STAGES)
def test_the_helpers_see_through_the_engine(stage, tmp_path):
    close(run_ranks(4, helpers, tmp_path, stage, tp=2)[0], one_process((6, 1))[1])


def by_hand(mesh, path):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = tpa.parallelize(build((6, 1)), mesh)
    tpa.mark_for_deepspeed(model)
    arguments = {"model": model, "mpu": tpa.DeepSpeedMPU(mesh), "config": str(path)}
    with pytest.raises(ValueError, match="Adafactor works on whole tensors"):
        deepspeed.initialize(optimizer=torch.optim.Adafactor(model.parameters()), **arguments)
    engine, *_ = deepspeed.initialize(optimizer=adam(model), **arguments)

    model = tpa.parallelize(build((6, 1)), mesh)
    args = argparse.Namespace(deepspeed_config=str(path), local_rank=mesh.rank)
    other, _, loader, _ = tpa.initialize_deepspeed(
        args=args,
        model=model,
        optimizer=adam(model),
        training_data=torch.utils.data.TensorDataset(torch.arange(8)),
    )
    loader.num_local_io_workers = 0  # workers take seconds to start
    return (
        fit_engine(engine, range(5), mesh),
        fit_engine(other, range(5), mesh),
        [int(row[0]) for row in loader],
    )


def test_the_mpu_and_the_marks_work_by_hand_and_deepspeeds_own_arguments_pass_through(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(configured(2)))
    results = run_ranks(4, by_hand, tmp_path / "ds.json", tp=2)
    close(results[0][0], one_process((6, 1))[0])
    close(results[0][1], one_process((6, 1))[0])
    rows = [result[2] for result in results]
    assert rows[0] == rows[1] and sorted(rows[0] + rows[2]) == list(range(8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tensor_parallel": {"autotp_size": 2}}, "autotp_size"),
        ({"sequence_parallel_size": 2}, "sequence_parallel_size"),
        (
            {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": "2"}},
            "zero_hpz_partition_size",
        ),
        ({"optimizer": {"type": "Lamb"}}, "Lamb .*works on whole tensors"),
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, "torch_autocast.dtype"),
        ({"gradient_clipping": "auto"}, '"auto" for gradient_clipping'),
        ({"zero_optimization": {"stage": "auto"}}, '"auto" for zero_optimization.stage'),
        ({"bf16": {"enabled": "auto"}}, '"auto" for bf16.enabled'),
    ],
)
def test_settings_that_would_compute_something_wrong_are_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        tpa.initialize_deepspeed(model=OwnModel(), config=configured(0, change))


def with_other_releases(mesh):
    import deepspeed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deepspeed, "__version_minor__", 19)
        with pytest.raises(ImportError, match=r"needs deepspeed 0\.20\.4 or later"):
            start(mesh, OwnModel(), configured(0))
    del deepspeed.DeepSpeedEngine._copy_recovery_script
    with pytest.raises(ImportError, match=r"deepspeed .* no DeepSpeedEngine\._copy_recovery"):
        start(mesh, OwnModel(), configured(0))


def test_a_deepspeed_that_is_too_old_or_lacks_a_private_name_is_refused():
    run_ranks(1, with_other_releases)
