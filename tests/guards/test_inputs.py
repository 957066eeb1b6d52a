"""The ranks of a replica get different batches, and dropout meets what differs by rank."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tp_attention as tpa
from tests.models import close, model_pair, tiny_config, tokens
from tests.ranks import run_ranks
from tests.targets import cases
from tests.training import OwnModel
from tp_attention.parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    gather_sequence,
    split_sequence,
    sum_gradients,
)

REFUSED = {"expected_exception": ValueError, "match": r"ranks disagree on .* mesh\.dp_rank"}


def other_batches(mesh, target):
    model, reference = model_pair(mesh)
    model = target.put(model)
    ids = tokens(2, 9).to(mesh.device)
    other = ids.clone()
    if mesh.rank == mesh.size - 1:
        other[1, 4] += 1
    for _ in range(3):
        model.train()(ids, labels=ids).loss.backward()
    for call in (
        lambda: model.train()(other, labels=ids),
        lambda: model.train()(ids, labels=other),
        lambda: model.eval()(other),
        lambda: model(ids, attention_mask=(other == ids).long()),
        lambda: model(ids[:, : 5 + mesh.rank]),
        lambda: model(inputs_embeds=target.put(torch.ones(2, 9, 36)) * (1 + mesh.rank)),
        lambda: model.model(other),
        lambda: model(other, past_key_values=tpa.ShardedCache(model, 9, 2)),
        lambda: tpa.token_logprobs(model, other),
    ):
        with pytest.raises(**REFUSED):
            call()
    close(model.eval()(ids).logits.cpu(), reference(ids.cpu()).logits, 1e-4)


@cases("ranks cp", [(2, 1), (3, 1), (2, 2)], gpu_float32=[(2, 1)])
def test_a_transformers_model_refuses_them_at_any_step_and_in_evaluation(target, ranks, cp):
    target.run(ranks, other_batches, cp=cp, shared_memory=ranks == 2)


def in_own_models(mesh):
    x = torch.randn(2, 5, 36)
    ids = tokens(2, 5)
    own = tpa.parallelize(OwnModel(), mesh)
    mha = tpa.MultiHeadAttention(36, 6, 0.0, mesh=mesh)
    gqa = tpa.GroupedQueryAttention(tiny_config(), mesh=mesh)
    mlp = nn.Sequential(ColumnParallelLinear(36, 7, mesh=mesh), RowParallelLinear(7, 36, mesh=mesh))
    for call in (
        lambda by: own(ids + by, ids, 1),
        lambda by: mha(x, x + by, x),
        lambda by: mha(x, x, x, torch.ones(5, 5).tril(by)),
        lambda by: gqa.eval()(x + by, torch.arange(5)),
        lambda by: gqa(x[:, :1] + by, torch.arange(1)),
        lambda by: mlp(mha(x + by, x, x)),
        lambda by: mlp(x + by),
        lambda by: split_sequence(x + by, mesh),
    ):
        for _ in range(3):
            call(0)
        with pytest.raises(**REFUSED), torch.no_grad():
            call(mesh.rank)
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    close(compiled(x), mlp(x))
    with pytest.raises(RuntimeError, match=REFUSED["match"]):
        compiled(x + mesh.rank)


@pytest.mark.parametrize("ranks", [2, 3])
def test_our_layers_refuse_them_in_a_model_of_the_users_own(ranks):
    run_ranks(ranks, in_own_models)


def masks_of(mesh, dropped):
    """Return each rank's dropout mask, for the features or tokens that all ranks have."""
    masks = mesh.tp.gather_objects((dropped == 0).cpu())
    return [mask[:, :3, :20] for mask in masks]


def assert_independent(masks):
    for mask in masks[1:]:
        assert 0.4 < (mask == masks[0]).float().mean() < 0.6


def dropping(mesh, target):
    x = target.put(torch.randn(8, 10, 6)).requires_grad_()
    up = target.put(ColumnParallelLinear(6, 65, mesh=mesh))
    down = target.put(RowParallelLinear(65, 65, mesh=mesh))
    for drop in (
        nn.Dropout(),
        nn.Dropout(inplace=True),
        F.dropout,
        lambda x: x * (torch.rand_like(x) < 0.5),
    ):
        hidden = drop(up(x).sigmoid() + 1)
        assert_independent(masks_of(mesh, hidden))
        # This is whole again, so all ranks must drop alike.
        first, *others = masks_of(mesh, F.dropout(down(hidden)))
        assert first.any() and all(torch.equal(first, mask) for mask in others)

    mlp = nn.Sequential(up, nn.Dropout(), down)
    found = []
    for reentrant in (None, False, True):
        torch.manual_seed(1)
        x.grad = None
        y = mlp(x) if reentrant is None else checkpoint(mlp, x, use_reentrant=reentrant)
        y.square().sum().backward()
        found.append(x.grad)
    close(found[1], found[0])
    close(found[2], found[0])

    mlp[1].p = 0.0
    state = torch.get_rng_state()
    assert type(mlp(x)) is torch.Tensor
    assert torch.equal(state, torch.get_rng_state())


@cases("ranks", [2, 3], gpu_float32=[2])
def test_dropout_between_a_column_and_a_row_is_independent_and_repeats_in_recomputation(
    target, ranks
):
    target.run(ranks, dropping)


def dropping_tokens(mesh):
    attention = tpa.MultiHeadAttention(24, 6, 0.0, mesh=mesh, sequence_parallel=True)
    part = sum_gradients(nn.LayerNorm(24), mesh)(split_sequence(torch.randn(8, 9, 24), mesh))
    out = attention(part, part, part, lengths=(9, 9))
    for each in (part, out):
        assert_independent(masks_of(mesh, F.dropout(each)))
    assert type(gather_sequence(out, mesh, 9)) is torch.Tensor


def test_so_is_dropout_on_the_tokens_of_sequence_parallelism():
    run_ranks(3, dropping_tokens)


def compiled_dropout(mesh):
    up = ColumnParallelLinear(6, 40, mesh=mesh)
    down = RowParallelLinear(40, 6, mesh=mesh)
    x = torch.randn(8, 10, 6)
    compiled = torch.compile(nn.Sequential(up, nn.Dropout()), backend="aot_eager")
    assert_independent(masks_of(mesh, compiled(x)))
    mlp = nn.Sequential(up, nn.GELU(), nn.Dropout(0.0), down)
    close(torch.compile(copy.deepcopy(mlp), fullgraph=True, backend="aot_eager")(x), mlp(x))
    close(down(torch.compile(F.gelu, backend="aot_eager")(up(x))), mlp(x))


def test_so_is_it_under_torch_compile_which_still_traces_the_layers_whole_without_dropout():
    run_ranks(2, compiled_dropout)
