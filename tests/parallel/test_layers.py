import copy
import math
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tp_attention as tpa
from tests.models import close, gradients
from tests.ranks import run_ranks
from tp_attention.parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    gather_sequence,
    split_sequence,
    sum_gradients,
    vocab_parallel_cross_entropy,
)


def stack(mesh, split):
    plain = nn.Sequential(
        nn.Embedding(101, 6, 60),
        nn.LayerNorm(6),
        nn.Linear(6, 13),
        nn.GELU(),
        nn.Linear(13, 6),
        nn.Linear(6, 101),
    ).double()
    torch.manual_seed(0)
    ours = nn.Sequential(
        VocabParallelEmbedding(101, 6, 60, mesh=mesh),
        sum_gradients(nn.LayerNorm(6), mesh) if split else nn.LayerNorm(6),
        ColumnParallelLinear(6, 13, mesh=mesh, sequence_parallel=split),
        nn.GELU(),
        RowParallelLinear(13, 6, mesh=mesh, sequence_parallel=split),
        ColumnParallelLinear(6, 101, mesh=mesh, gather_output=True),
    ).double()
    # The same seed gives the same weights.
    close(tpa.full_state_dict(ours), dict(plain.state_dict()))
    assert len(ours[0].weight) <= math.ceil(101 / mesh.tp_size)
    assert ours[4].weight.shape[1] <= math.ceil(13 / mesh.tp_size)
    ours = copy.deepcopy(ours)
    for length in (7, 1):
        ids = torch.randint(55, 65, (3, length)) if length > 1 else torch.tensor([[0], [100]])
        x = ours[0](ids)
        if split:
            x = gather_sequence(ours[1:5](split_sequence(x, mesh)), mesh, length)
        else:
            x = ours[1:5](x)
        out = ours[5](x)
        close(out, plain(ids))
        out.sin().sum().backward()
        plain(ids).sin().sum().backward()
        close(tpa.full_gradients(ours), gradients(plain))
    for bad in (101, -1):
        with pytest.raises(IndexError):
            ours[0](torch.tensor([bad]))


@pytest.mark.parametrize("split", [False, True], ids=["plain", "sequence parallel"])
@pytest.mark.parametrize(("ranks", "shared"), [(1, True), (3, False), (4, True)])
def test_uneven_layers_match_torch_in_weights_outputs_and_accumulated_gradients(
    ranks, shared, split
):
    run_ranks(ranks, stack, split, shared_memory=shared)


def cross_entropy(mesh):
    logits = (torch.randn(3, 5, 101).double() * 30).requires_grad_()
    labels = torch.randint(101, (3, 5))
    labels[0] = 7
    own = logits.detach().tensor_split(4, -1)[mesh.rank].requires_grad_()
    for count in (None, 40):
        loss = vocab_parallel_cross_entropy(
            own, labels, 101, mesh, ignore_index=7, num_items_in_batch=count
        )
        expected = F.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), ignore_index=7, reduction="sum"
        )
        expected = expected / (count or (labels != 7).sum())
        close(loss, expected)
        (gradient,) = torch.autograd.grad(loss, own)
        (whole_gradient,) = torch.autograd.grad(expected, logits)
        close(gradient, whole_gradient.tensor_split(4, -1)[mesh.rank])
    narrow = vocab_parallel_cross_entropy(own.bfloat16(), labels, 101, mesh)
    close(narrow, F.cross_entropy(logits.bfloat16().float().flatten(0, 1), labels.flatten()))
    with pytest.raises(RuntimeError, match="out of bounds"):
        vocab_parallel_cross_entropy(own, labels + 101, 101, mesh)


def test_the_vocabulary_parallel_loss_matches_cross_entropy():
    run_ranks(4, cross_entropy)


def bad_states(mesh):
    layer = RowParallelLinear(5, 3, mesh=mesh)
    before = tpa.full_state_dict(layer)
    good = {"weight": torch.zeros(3, 5), "bias": torch.ones(3)}
    for state, message in [
        ({"weight": good["weight"]}, "missing for bias"),
        (good | {"other": torch.ones(1)}, "other"),
        (good | {"bias": torch.ones(4)}, r"bias has shape \(4,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            tpa.load_full_state_dict(layer, state)
        close(tpa.full_state_dict(layer), before)
    tpa.load_full_state_dict(layer, good)
    close(layer(torch.randn(1, layer.weight.shape[1])), torch.ones(1, 3))
    assert bool(tpa.full_state_dict(layer, rank0_only=True)) == (mesh.rank == 0)


def test_a_bad_state_dict_changes_nothing_and_the_output_bias_is_added_once():
    run_ranks(2, bad_states)


def disagree(mesh):
    with pytest.raises(ValueError, match="tp=3 does not divide the 2 ranks"):
        tpa.init(tp=3)
    half_tied = nn.Sequential(VocabParallelEmbedding(9, 4), nn.Linear(4, 9))
    half_tied[1].weight = half_tied[0].weight
    with pytest.raises(ValueError, match="tied but not sharded alike"):
        tpa.parallelize(half_tied, mesh)
    with pytest.raises(ValueError, match="nothing to shard"):
        tpa.parallelize(nn.Linear(2, 2), mesh)
    layer = ColumnParallelLinear(4, 4, mesh=mesh)
    if mesh.rank == 0:
        with (
            mock.patch.object(mesh, "timeout", 0.2),
            pytest.raises(RuntimeError, match="every rank must call full_state_dict"),
        ):
            tpa.full_state_dict(layer)
    while mesh.rank == 1 and not mesh.store.check(["done"]):
        time.sleep(0.01)
    mesh.store.set("done", "")
    assert tpa.full_state_dict(layer)["weight"].shape == (4, 4)
    torch.manual_seed(mesh.rank)
    with pytest.raises(ValueError, match="ranks disagree on weight in parallelize"):
        tpa.parallelize(ColumnParallelLinear(4, 4), mesh)


def test_mistakes_at_set_up_are_named_on_every_rank():
    run_ranks(2, disagree)
