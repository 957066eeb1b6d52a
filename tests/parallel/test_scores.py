"""Scores over a vocabulary that is split among the ranks, against a float64 formula."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.models import close
from tests.ranks import run_ranks, traced
from tp_attention.parallel import vocab_parallel_cross_entropy
from tp_attention.parallel.communication.collectives import sum_partials
from tp_attention.parallel.loss import scores
from tp_attention.parallel.loss.scores import Scores, ScoringRequest, score, score_logits
from tp_attention.parallel.sharding.heads import split_evenly
from tp_attention.parallel.sharding.shards import Shard

VOCAB_SIZE = 23
HIDDEN_SIZE = 4


def formula(logits, targets):
    logprobs = logits.log_softmax(-1)
    return Scores(
        logprobs=logprobs.gather(-1, targets[..., None])[..., 0],
        entropy=-(logprobs.exp() * logprobs).sum(-1),
        mean_logits=logits.mean(-1),
        log_sum_of_squares=(2 * logprobs).logsumexp(-1),
        is_best=logits.argmax(-1) == targets,
    )


def assert_same_scores(found, expected):
    close(found._asdict(), expected._asdict())
    assert [field.requires_grad for field in found] == [True, False, False, False, False]


def derivatives(logprobs, logits, add_up):
    """Return a gradient by the fast backward, and the gradient of its squared norm."""
    loss = logprobs.sin().sum()
    (first,) = torch.autograd.grad(loss, logits, retain_graph=True)
    (recorded,) = torch.autograd.grad(loss, logits, create_graph=True)
    (second,) = torch.autograd.grad(add_up(recorded.square().sum()), logits, retain_graph=True)
    return torch.stack([first, second])


def from_logits(mesh):
    scores.CHUNK = 50  # Several chunks, whose number differs between the ranks.
    slices = split_evenly(VOCAB_SIZE, mesh.tp_size)
    shard = Shard((VOCAB_SIZE, HIDDEN_SIZE), 0, (slices,), mesh.tp_rank)
    columns = slice(shard.own.start, shard.own.stop)
    x = torch.randn(3, 7, HIDDEN_SIZE, dtype=torch.float64)
    weight = torch.randn(VOCAB_SIZE, HIDDEN_SIZE, dtype=torch.float64)
    logits = (x @ weight.T).requires_grad_()
    targets = torch.randint(VOCAB_SIZE, (3, 7))
    targets[0] = logits[0].argmax(-1)
    own = logits.detach()[..., columns].requires_grad_()
    expected = formula(logits, targets)

    with traced() as calls:
        found = score_logits(own, shard, mesh.tp, targets, with_statistics=True)
        torch.autograd.grad(found.logprobs.sum(), own, retain_graph=True)
    assert len(calls) == (1 if mesh.tp_size > 1 else 0)
    assert_same_scores(found, expected)

    request = ScoringRequest(targets, nn.Identity(), with_statistics=True)
    by_head = score(x.requires_grad_(), weight[columns], None, shard, mesh.tp, request)
    assert_same_scores(by_head, expected)

    plain = score_logits(own, shard, mesh.tp, targets, with_statistics=False)
    assert plain[1:] == (None,) * 4
    expected_derivatives = derivatives(expected.logprobs, logits, lambda total: total)
    for result in (plain, found):
        own_derivatives = derivatives(result.logprobs, own, partial(sum_partials, group=mesh.tp))
        close(own_derivatives, expected_derivatives[..., columns])

    narrow = score_logits(own.bfloat16(), shard, mesh.tp, targets, with_statistics=True)
    close(narrow._asdict(), formula(logits.bfloat16().float(), targets)._asdict())

    empty = score_logits(own[:0], shard, mesh.tp, targets[:0], with_statistics=True)
    assert all(field.shape == (0, 7) for field in empty)
    with pytest.raises(ValueError, match="expected this rank's logits as"):
        score_logits(own[:2], shard, mesh.tp, targets, with_statistics=False)


@pytest.mark.parametrize("ranks", [1, 3])
def test_logits_that_exist_get_the_scores_and_gradients_of_the_formula(ranks):
    run_ranks(ranks, from_logits)


def compiled_loss(mesh):
    labels = torch.randint(VOCAB_SIZE, (2, 5))
    logits = torch.randn(2, 5, VOCAB_SIZE, requires_grad=True)
    own = logits.detach().tensor_split(mesh.tp_size, -1)[mesh.tp_rank].clone().requires_grad_()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def loss_of(own):
        return vocab_parallel_cross_entropy(own, labels, VOCAB_SIZE, mesh)

    found = loss_of(own)
    expected = nn.functional.cross_entropy(logits.mT, labels)
    (found + expected).backward()
    close(found, expected)
    close(own.grad, logits.grad.tensor_split(mesh.tp_size, -1)[mesh.tp_rank])


def test_the_loss_compiles_as_one_graph():
    run_ranks(2, compiled_loss)
