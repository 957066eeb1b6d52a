"""Each rank runs alone and sends nothing, so a wrong order fails here and does not hang NCCL."""

import pytest
import torch

import tp_attention as tpa
from tests.models import FAMILIES, left_padded, tiny_model
from tests.ranks import traced
from tests.training import OwnModel, micro_batches


def assert_no_deadlock(size, work):
    """Play the collectives as if each blocked until all its ranks reach it with equal sizes."""
    queues = []
    for rank in range(size):
        with traced() as calls:
            work(tpa.Mesh(size, rank=rank))
        queues.append(calls)
    assert all(queues)
    while any(queues):
        heads = [queue[0] for queue in queues if queue]
        ready = [call for call in heads if all(queues[rank][:1] == [call] for rank in call[1])]
        assert ready, f"stuck at {heads}"
        for rank in ready[0][1]:
            queues[rank].pop(0)


@pytest.mark.parametrize(("size", "heads"), [(3, (6, 2)), (7, (9, 3))])
@pytest.mark.parametrize("family", FAMILIES)
def test_all_ranks_of_a_model_make_their_collectives_in_one_order(family, size, heads):
    def work(mesh):
        model = tpa.parallelize(tiny_model(family, heads), mesh, sequence_parallel=size == 7)
        batch = left_padded(4, (0, 2))
        model.train()(**batch, labels=batch["input_ids"]).loss.backward()
        tpa.clip_grad_norm_(model, 1.0)
        cache = tpa.ShardedCache(model.eval(), 9, 2)
        for new in (1, 1, 4, 1):  # at first, some ranks store nothing
            model(batch["input_ids"][:, :new], past_key_values=cache)

    assert_no_deadlock(size, work)


def test_so_do_those_of_a_users_own():
    def work(mesh):
        model = tpa.parallelize(OwnModel(), mesh)
        model(**micro_batches(0)[0])["loss"].backward()

    assert_no_deadlock(4, work)


def crossed(mesh):
    groups = [mesh.tp, mesh.subgroup([[0, 1], [2]])]
    if mesh.rank > 0:
        groups.reverse()
    for group in groups:
        group.all_reduce(torch.ones(1))


def uneven(mesh):
    mesh.tp.all_reduce(torch.ones(1 + mesh.rank))


@pytest.mark.parametrize("work", [crossed, uneven])
def test_the_check_fails_on_a_wrong_order_or_size(work):
    with pytest.raises(AssertionError, match="stuck"):
        assert_no_deadlock(3, work)
