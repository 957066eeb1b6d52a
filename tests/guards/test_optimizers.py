"""An optimizer is judged by what it does, and one that needs whole tensors gets them."""

from importlib.util import find_spec

import pytest
import torch
import transformers
from torch import nn

import tp_attention as tpa
from tests.guards.test_updates import backward
from tests.models import close, tiny_model, tokens
from tests.ranks import run_ranks
from tests.targets import Slow, cases
from tp_attention.parallel.training.optimizers.trial import why_not_elementwise


class Normalised(torch.optim.Optimizer):
    """LAMB's trust ratio, on SGD with momentum. It counts its steps in its groups."""

    def __init__(self, parameters, lr=1e-2):
        super().__init__(parameters, {"lr": lr, "steps": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                if parameter.grad is not None:
                    state = self.state[parameter]
                    momentum = state.setdefault("momentum", torch.zeros_like(parameter))
                    momentum.lerp_(parameter.grad, 0.5)
                    parameter -= self.update(parameter, momentum) * group["lr"] / group["steps"]

    def update(self, parameter, momentum):
        return momentum * parameter.norm() / momentum.norm()


class ByFanIn(Normalised):
    def update(self, parameter, momentum):
        return momentum / parameter.shape[-1]


class AdamWithLambdaDecay(torch.optim.AdamW):
    pass


class ClippingAdam(torch.optim.Adam):
    def step(self):
        gradients = [x.grad for group in self.param_groups for x in group["params"]]
        torch._foreach_div_(gradients, torch.stack([x.norm() for x in gradients]).norm())
        super().step()


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters, kind=Normalised):
        self.inner = kind(parameters)
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.state = self.inner.state

    def step(self, closure=None):
        self.inner.step()


def matrices(model):
    return [parameter for parameter in model.parameters() if parameter.ndim == 2]


STOCK = ("SGD", "AdamW", "Adagrad", "Adadelta", "NAdam", "RAdam", "RMSprop", "Rprop")
ELEMENTWISE = [
    *(getattr(torch.optim, name) for name in STOCK),
    AdamWithLambdaDecay,
    lambda x: Wrapper(x, torch.optim.Adam),
    lambda x: torch.optim.Adam(x, fused=True),
]
NEED_WHOLES = [
    torch.optim.Muon,
    torch.optim.Adafactor,
    transformers.Adafactor,
    Normalised,
    ByFanIn,
    ClippingAdam,
    lambda x: Wrapper(x, torch.optim.Muon),
    torch.optim.LBFGS,
]


@pytest.mark.parametrize("make", ELEMENTWISE + NEED_WHOLES)
def test_the_trial_tells_the_two_kinds_apart_and_leaves_no_trace(make):
    parameters = [nn.Parameter(torch.randn(5, 3)), nn.Parameter(torch.randn(4, 6))]
    optimizer = make(parameters)
    stateful = [optimizer]
    if optimizer.defaults["lr"]:
        stateful.append(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step))

    def describe():
        return repr((parameters, [each.state_dict() for each in stateful]))

    before = describe()
    random_state = torch.get_rng_state()
    assert (why_not_elementwise(optimizer) is None) == (make in ELEMENTWISE)
    assert describe() == before
    assert torch.equal(torch.get_rng_state(), random_state)


def unwrapped(mesh):
    model = tpa.parallelize(tiny_model(), mesh)
    backward(model)
    before = tpa.full_state_dict(model)
    for make in NEED_WHOLES:
        with pytest.raises(
            ValueError, match=r"would take each shard for a whole.*tpa\.whole_tensor_optimizer"
        ):
            make(matrices(model)).step()
    with pytest.raises(ValueError, match=r"one tensor depends on the others.*tpa\.clip_grad_norm_"):
        tpa.whole_tensor_optimizer(model, ClippingAdam(model.parameters()))
    assert all(map(torch.equal, before.values(), tpa.full_state_dict(model).values()))
    AdamWithLambdaDecay(model.parameters()).step()
    assert not any(map(torch.equal, before.values(), tpa.full_state_dict(model).values()))


@pytest.mark.parametrize("ranks", [2, 3])
def test_one_that_needs_whole_tensors_is_refused_before_its_first_update(ranks):
    run_ranks(ranks, unwrapped)


MAKERS = {
    "Muon": lambda model: torch.optim.Muon(matrices(model), lr=0.02),
    "Adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
    "LAMB": lambda model: Normalised(model.parameters()),
    "wrapper": lambda model: Wrapper(model.parameters()),
    "Adagrad": lambda model: torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1),
}


def unsharded(family):
    if family == "llama":
        return tiny_model(family, attention_bias=False)
    return tiny_model(family)


def prepared(mesh, name, family):
    model = tpa.parallelize(unsharded(family), mesh).to(mesh.device)
    if mesh.dp_size > 1:
        model = tpa.data_parallel(model, mesh, shard=True)
    return model, tpa.whole_tensor_optimizer(model, MAKERS[name](model))


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.step()
        optimizer.zero_grad()
    return tpa.full_state_dict(model)


def wrapped(mesh, target, names, family):
    """Both get the very same gradients, since Muon's bfloat16 blows up their last bits."""
    for name in names:
        model, optimizer = prepared(mesh, name, family)
        reference = unsharded(family).to(mesh.device)
        theirs = MAKERS[name](reference)
        start = tpa.full_state_dict(model)
        for step in range(3):
            backward(model, step)
            if step == 1:
                model.model.embed_tokens.weight.grad = None
            found = tpa.full_gradients(model)
            for key, parameter in reference.named_parameters():
                parameter.grad = found[key].to(mesh.device) if key in found else None
            for each in (optimizer, theirs):
                each.param_groups[0]["lr"] *= 0.9
                each.step()
            model.zero_grad()
        close(tpa.full_state_dict(model), tpa.full_state_dict(reference), 1e-7)
        assert not torch.equal(start["lm_head.weight"], reference.lm_head.weight.cpu())

        values = [x for state in optimizer.state.values() for x in state.values()]
        own = sum(x.numel() for x in values if torch.is_tensor(x))
        held = mesh.world.gather_objects(own)
        assert 0 < max(held) < 1.5 * sum(held) / mesh.size


@cases(
    "tp dp names family",
    [
        (2, 1, ["Muon", "LAMB", "Adagrad"], "llama"),
        (3, 1, ["Muon", "Adafactor", "wrapper"], "llama"),
        (2, 2, ["Adafactor", "Adagrad"], "llama"),
        (3, 1, ["Muon", "Adagrad"], "phi3"),
        (1, 1, ["LAMB"], "phi3"),
        Slow((1, 2, ["Muon"], "llama")),
        Slow((3, 1, ["LAMB"], "mixtral")),
    ],
    gpu_float32=[(2, 1, ["Muon", "Adafactor"], "llama")],
)
def test_wrapped_it_gives_one_devices_update_and_the_ranks_share_its_state(
    target, tp, dp, names, family
):
    target.run(tp * dp, wrapped, names, family, tp=tp)


def resumed(mesh, name, folder, steps):
    model, optimizer = prepared(mesh, name, "llama")
    if steps.start:
        tpa.load_checkpoint(folder, model, optimizer)
    state = train(model, optimizer, steps)
    tpa.save_checkpoint(folder, model, optimizer)
    return state


@pytest.mark.parametrize("name", ["Adafactor", pytest.param("wrapper", marks=pytest.mark.slow)])
def test_its_state_moves_between_layouts_in_a_checkpoint(name, tmp_path):
    expected = train(*prepared(tpa.Mesh(), name, "llama"), range(5))
    for step, (tp, dp) in enumerate([(1, 1), (3, 1), (2, 2), (2, 1), (1, 1)]):
        found = run_ranks(tp * dp, resumed, name, tmp_path, range(step, step + 1), tp=tp)[0]
    close(found, expected)


def in_trainer(mesh, folder):
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens(6, 8)]

    def trainer(model, optim="adamw_torch", **given):
        arguments = transformers.TrainingArguments(
            folder / str(mesh.size),
            use_cpu=True,
            max_steps=2,
            save_steps=1,
            learning_rate=1e-2,
            optim=optim,
        )
        return tpa.Trainer(model, arguments, train_dataset=rows, **given)

    models = [tpa.parallelize(tiny_model(attention_bias=False), mesh) for _ in range(4)]
    if mesh.size > 1:
        with pytest.raises(ValueError, match="Wrapper would take each shard for a whole"):
            trainer(models[0], optimizers=(Wrapper(matrices(models[0]), torch.optim.Muon), None))
    trainer(models[0], optimizer_cls_and_kwargs=(AdamWithLambdaDecay, {"eps": 1e-3})).train()
    lamb = tpa.whole_tensor_optimizer(models[1], MAKERS["LAMB"](models[1]))
    trainer(models[1], optimizers=(lamb, None)).train()
    trainer(models[2], optim="adafactor").train()
    trainer(models[3], optim="adafactor").train(str(folder / str(mesh.size) / "checkpoint-1"))
    close(tpa.full_state_dict(models[3]), tpa.full_state_dict(models[2]), 1e-7)
    return [tpa.full_state_dict(model) for model in models]


@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_trainer_judges_by_behaviour_and_wraps_what_it_makes_itself(ranks, tmp_path):
    expected = run_ranks(1, in_trainer, tmp_path)[0]
    found = run_ranks(ranks, in_trainer, tmp_path)[0]
    for ours, theirs in zip(found, expected, strict=True):
        close(ours, theirs, 1e-4)
