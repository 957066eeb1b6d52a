"""The lines of an ordinary training loop give one device's update, or are refused before it."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_ as torchs_clip  # As in a script, before `init`.

import tp_attention as tpa
from tests.models import close, gradients, model_pair, tiny_model, tokens
from tests.ranks import run_ranks
from tests.targets import cases
from tests.training import OwnModel

RANKS = pytest.mark.parametrize("ranks", [2, 3])


def backward(model, seed=1, scaler=None):
    ids = tokens(2, 9, seed).to(next(model.parameters()).device)
    loss = model.train()(input_ids=ids, labels=ids, num_items_in_batch=16)["loss"]
    if scaler is not None:
        loss = scaler.scale(loss)
    loss.backward()


def named(model, part):
    return (parameter for name, parameter in model.named_parameters() if part in name)


def clipping_beside_a_plain_parameter(model, reference):
    """One that FSDP2 does not hold has a gradient that is no DTensor."""
    outside_gradients = []
    for each, clip in ((model, tpa.clip_grad_norm_), (reference, torchs_clip)):
        outside = nn.Parameter(torch.zeros(3))
        outside.grad = torch.ones(3)
        clip([*each.parameters(), outside], 0.01)
        outside_gradients.append(outside.grad)
    close(*outside_gradients)
    close(tpa.full_gradients(model), gradients(reference))


def clipping(mesh, target, is_fully_sharded):
    for reference in (tiny_model(), OwnModel()):
        model = target.put(tpa.parallelize(copy.deepcopy(reference), mesh))
        model = copy.deepcopy(model)  # a copy's shards must be known too
        if is_fully_sharded:
            model = tpa.data_parallel(model, mesh, shard=True)
        backward(model)
        backward(reference)
        unclipped = {
            parameter: parameter.grad.clone()
            for parameter in (*model.parameters(), *reference.parameters())
            if parameter.grad is not None
        }
        for clip in (torchs_clip, tpa.clip_grad_norm_):
            for norm_type, part in ((2, ""), (1, ""), (math.inf, ""), (2, "v_proj"), (2, "norm")):
                for parameter, gradient in unclipped.items():
                    parameter.grad = gradient.clone()
                norm = float(clip(named(model, part), 0.01, norm_type=norm_type))
                expected = float(torchs_clip(named(reference, part), 0.01, norm_type=norm_type))
                assert expected > 0.01
                assert norm == pytest.approx(expected, rel=1e-4)
                close(tpa.full_gradients(model), gradients(reference))
    found = float(nn.utils.get_total_norm(model.parameters()))
    expected = float(nn.utils.get_total_norm(reference.parameters()))
    assert found == pytest.approx(expected, rel=1e-5)
    if is_fully_sharded:
        clipping_beside_a_plain_parameter(model, reference)
    else:
        if mesh.rank == 1:
            model.head.weight.grad[0, 0] = math.nan
        with pytest.raises(RuntimeError, match="non-finite"):
            tpa.clip_grad_norm_(model.head.weight, 1.0, error_if_nonfinite=True)


@cases("tp dp", [(2, 1), (3, 1), (2, 2)], gpu_float32=[(2, 1)])
def test_torchs_clipping_and_ours_take_any_parameters_and_use_the_whole_norm(target, tp, dp):
    target.run(tp * dp, clipping, dp > 1, tp=tp)


def test_the_norm_of_narrow_gradients_is_taken_in_float32():
    parameter = nn.Parameter(torch.zeros(4, dtype=torch.float16))
    parameter.grad = torch.full_like(parameter, 60_000)  # Their norm is beyond float16.
    norm = tpa.clip_grad_norm_(parameter, 2000.0)
    close(norm, torch.tensor(120_000.0))
    close(parameter.grad, torch.full_like(parameter, 1000), 1e-3)


def scaling(mesh, target, fused):
    model, reference = model_pair(mesh)
    scales = []
    for each in (target.put(model), reference):
        weight = each.model.layers[0].mlp.up_proj.weight
        scaler = torch.amp.GradScaler(weight.device.type, growth_interval=2)
        optimizer = torch.optim.AdamW(each.parameters(), lr=1e-2, eps=1e-3, fused=fused)
        for step in range(4):
            backward(each, step, scaler)
            if step == 1 and (each is reference or mesh.rank == 1):
                weight.grad[0, 0] = math.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
    assert scales[:4] == scales[4:] == [65536, 32768, 32768, 65536]
    close(tpa.full_state_dict(model), reference.state_dict(), 1e-4)


@cases("ranks fused", [(2, False), (3, True)], gpu_float32=[(2, True)])
def test_an_overflow_in_one_shard_makes_grad_scaler_skip_on_all_ranks(target, ranks, fused):
    target.run(ranks, scaling, fused)


def clip_by_hand(mesh, model, optimizer):
    backward(model)
    norm = sum(parameter.grad.square().sum() for parameter in model.parameters()).sqrt()
    for parameter in model.parameters():
        parameter.grad /= norm


def loss_from_the_heads_weight(mesh, model, optimizer):
    hidden = model.model(tokens(2, 9).to(mesh.device))[0]
    (hidden @ model.lm_head.weight.T).logsumexp(-1).mean().backward()


def other_seeds(mesh, model, optimizer):
    torch.manual_seed(mesh.rank)
    with model.model.norm.register_forward_pre_hook(lambda _, args: nn.functional.dropout(args[0])):
        backward(model)


def schedule_on_one_rank(mesh, model, optimizer):
    backward(model)
    if mesh.rank == 0:
        optimizer.param_groups[0]["lr"] /= 2


def falling_apart(mesh, target):
    model = target.put(tpa.parallelize(tiny_model(), mesh))
    optimizer = torch.optim.AdamW(model.parameters())
    backward(model)
    optimizer.step()
    before = tpa.full_state_dict(model)
    for fault, message in {
        clip_by_hand: "different gradients.*tpa.clip_grad_norm_",
        loss_from_the_heads_weight: "different gradients.*lm_head.weight",
        other_seeds: "different gradients.*seeds",
        schedule_on_one_rank: "different learning rates",
    }.items():
        optimizer.zero_grad()
        fault(mesh, model, optimizer)
        with pytest.raises(ValueError, match=message):
            optimizer.step()
    assert all(map(torch.equal, before.values(), tpa.full_state_dict(model).values()))


@cases("ranks", [2, 3], gpu=[2])
def test_an_update_that_would_differ_between_ranks_is_refused_before_it_is_made(target, ranks):
    target.run(ranks, falling_apart)


def on_three_replicas(mesh, dtype):
    model = tpa.parallelize(tiny_model(heads=(3, 1)), mesh).to(dtype)
    model = DistributedDataParallel(model, process_group=mesh.dp.process_group(mesh.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    start = model.module.model.norm.weight.clone()
    for step in range(12):
        backward(model, 100 * mesh.dp_rank + step)
        optimizer.step()
        optimizer.zero_grad()
    assert not torch.equal(start, model.module.model.norm.weight)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)]
)
def test_replicas_that_add_up_their_gradients_in_different_orders_are_not_refused(dtype):
    run_ranks(6, on_three_replicas, dtype, tp=2)


def initialise(module):
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        module.weight.data /= module.weight.data.norm()
    elif isinstance(module, nn.Embedding):
        module.weight = nn.Parameter(torch.randn_like(module.weight))
    elif isinstance(module, tpa.MultiHeadAttention):
        nn.init.normal_(module.out_proj.weight)
        module.q_proj.reset_parameters()


def initialised(mesh, target):
    def build(mesh):
        torch.manual_seed(0)
        layers = (
            tpa.parallel.VocabParallelEmbedding(11, 24, mesh=mesh),
            tpa.MultiHeadAttention(24, 4, mesh=mesh),
        )
        model = target.put(nn.ModuleList([*layers, nn.Linear(24, 3)]))
        torch.manual_seed(3)
        return model.apply(initialise)

    model = build(mesh)
    reference = build(None)
    close(tpa.full_state_dict(model), tpa.full_state_dict(reference), 1e-6)
    assert len(model[1].q_proj.weight) < 24 and len(model[0].weight) < 11


@cases("ranks", [2, 3], gpu_float32=[2])
def test_apply_draws_the_weights_that_it_does_on_one_device(target, ranks):
    target.run(ranks, initialised)


def initialised_as_shards(mesh):
    for model in (tpa.parallelize(tiny_model(), mesh), tpa.parallelize(OwnModel(), mesh)):
        torch.manual_seed(0)
        for parameter in model.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_normal_(parameter)
        with pytest.raises(ValueError, match=r"shards of .* repeat each other.*model\.apply"):
            torch.optim.SGD(model.parameters()).step()


@RANKS
def test_shards_that_were_drawn_one_by_one_from_the_same_numbers_are_refused(ranks):
    run_ranks(ranks, initialised_as_shards)


def with_equal_heads(mesh):
    reference = tiny_model(heads=(6, 6))
    for layer in reference.model.layers:
        layer.self_attn.k_proj.weight.data = layer.self_attn.k_proj.weight.data[:8].repeat(6, 1)
    loaded = tpa.parallelize(tiny_model(heads=(6, 6)), mesh)
    tpa.load_full_state_dict(loaded, reference.state_dict())
    for model in (loaded, tpa.parallelize(copy.deepcopy(reference), mesh).bfloat16()):
        backward(model)
        torch.optim.SGD(model.parameters()).step()
        assert model.lm_head.weight.grad.any()


def test_whole_weights_whose_heads_repeat_each_other_train():
    run_ranks(2, with_equal_heads)
