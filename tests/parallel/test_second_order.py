"""`autograd.grad(create_graph=True)`, and then a gradient of that."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tp_attention as tpa
from tests.models import cast, close, gradients, model_pair, tokens
from tests.ranks import run_ranks
from tests.targets import Slow, cases
from tp_attention.attention.core.attend import attend
from tp_attention.attention.core.masks import Mask
from tp_attention.attention.core.parts import ScoreSettings
from tp_attention.parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    gather_sequence,
    split_sequence,
    vocab_parallel_cross_entropy,
)
from tp_attention.parallel.communication.collectives import sum_partials
from tp_attention.parallel.sharding.inventory import entries


def penalise(loss, model, x, mesh=None):
    """Differentiate a function of all first gradients: the input's, and each weight's once."""
    found = entries(model, buffers=False, ties=False)
    for_x, *for_weights = torch.autograd.grad(
        loss, [x, *(entry.tensor for entry in found)], create_graph=True
    )
    penalty = for_x.square().sum()
    for entry, gradient in zip(found, for_weights, strict=True):
        term = gradient.square().sum()
        if entry.shard and mesh:
            # Each holder of a shared slice has its whole gradient, so only the value is shared.
            holders = entry.shard.slices.count(entry.shard.own)
            term = sum_partials(term - term.detach() * (1 - 1 / holders), mesh.tp)
        penalty = penalty + term
    penalty.backward()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = ColumnParallelLinear(6, 7)
        self.down = RowParallelLinear(7, 6)
        self.head = ColumnParallelLinear(6, 5)

    def forward(self, x, mesh):
        if self.up.sequence_parallel:
            x = split_sequence(x, mesh)
        x = self.down(self.up(x).tanh())
        if self.up.sequence_parallel:
            x = gather_sequence(x, mesh, 4)
        return vocab_parallel_cross_entropy(self.head(x.sin()), tokens(2, 4) % 5, 5, mesh)


def of_layers(mesh, sequence_parallel, narrow):
    whole = Classifier()
    x = torch.randn(2, 4, 6, requires_grad=True)
    model = tpa.parallelize(copy.deepcopy(whole), mesh, sequence_parallel)
    model.head.sequence_parallel = False
    hidden = nn.Linear.forward(whole.down, nn.Linear.forward(whole.up, x).tanh())
    logits = nn.Linear.forward(whole.head, hidden.sin())
    penalise(nn.functional.cross_entropy(logits.mT, tokens(2, 4) % 5), whole, x)
    with torch.autocast("cpu", torch.float16, enabled=narrow):
        loss = model(x, mesh)
    penalise(loss, model, x, mesh)
    close(tpa.full_gradients(model), gradients(whole), 2e-3 if narrow else 1e-6)


@pytest.mark.parametrize(
    ("ranks", "sequence_parallel", "narrow"),
    [(2, False, False), (3, True, False), (3, False, True), (2, True, True)],
)
def test_the_layers_and_the_loss_have_one_devices_second_derivatives(
    ranks, sequence_parallel, narrow
):
    run_ranks(ranks, of_layers, sequence_parallel, narrow)


def of_a_model(mesh, target, family, sequence_parallel):
    model, reference = model_pair(mesh, family, sequence_parallel=sequence_parallel)
    ids = tokens(2, 9)
    embeddings = torch.randn(2, 9, reference.config.hidden_size)

    def run(model, x, mesh=None):
        x = x.clone().requires_grad_()
        x_and_table = x + model.get_input_embeddings()(ids.to(x.device))
        # As on one device, PyTorch's fused kernels have no second derivative.
        with sdpa_kernel(SDPBackend.MATH):
            loss = model.train()(inputs_embeds=x_and_table, labels=ids.to(x.device)).loss
            penalise(loss, model, x, mesh)
        return tpa.full_gradients(model)

    found = run(target.put(model), target.put(embeddings), mesh)
    expected = run(cast(reference, torch.float64), embeddings.double())
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 1e-4 * max(gradient.norm(), 1), name


@cases(
    "ranks cp family sequence_parallel",
    [
        (2, 1, "llama", False),
        (3, 1, "qwen3", True),
        (2, 2, "llama", False),
        Slow((3, 1, "olmo2", False)),
    ],
    gpu_float32=[(2, 1, "llama", True)],
)
def test_a_language_model_has_one_devices_second_derivatives(
    target, ranks, cp, family, sequence_parallel
):
    target.run(ranks, of_a_model, family, sequence_parallel, cp=cp)


def of_the_core(mesh, target, documents):
    def run(q, k, v, formula):
        if formula:
            places = torch.arange(12)
            seen = places[:, None] >= places
            if documents:
                seen &= (places[:, None] < 5) == (places < 5)
            scores = (q @ k.mT * 0.25).masked_fill(~seen, -torch.inf)
            out = scores.softmax(3) @ v
            lse = scores.logsumexp(3)
        else:
            out, lse = attend(
                q, k, v, Mask(0, documents=documents), ScoreSettings(0.25), return_lse=True
            )
        first = torch.autograd.grad(out.sin().sum() + lse.sum(), (q, k, v), create_graph=True)
        return torch.stack(torch.autograd.grad(sum(x.square().sum() for x in first), (q, k, v)))

    qkv = torch.randn(3, 1, 2, 12, 16)
    found = run(*(x.requires_grad_() for x in target.put(qkv).unbind()), False)
    target.check(
        found,
        lambda dtype: run(*(x.requires_grad_() for x in qkv.to(dtype).clone().unbind()), True),
    )


@cases("documents", [None, [[5, 7]]], interpreted=[[[5, 7]]], gpu=[None, [[5, 7]]])
def test_the_cores_kernels_have_the_formulas_second_derivatives(target, documents):
    target.run(1, of_the_core, documents)
