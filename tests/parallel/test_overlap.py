"""What is computed while a collective is under way.

One rank is late for each collective, so a result that is read too early is wrong.
"""

import re
import time
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import tp_attention as tpa
from tests.models import cast, gradients, model_pair, tokens
from tests.ranks import traced
from tests.targets import cases
from tp_attention.parallel import ColumnParallelLinear, split_sequence

WORDS = {
    "allreduce": "reduce",
    "allgather": "gather",
    "reduce_scatter": "scatter",
    r"^(add)?mm$": "mm",
    "^_scaled_dot_product": "attend",
}


class Timeline(TorchDispatchMode):
    def __init__(self, is_late):
        super().__init__()
        self.is_late = is_late
        self.events = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for pattern, word in WORDS.items():
            if re.search(pattern, op.overloadpacket.__name__):
                self.events.append(word)
        if self.is_late and op.namespace == "c10d":
            time.sleep(0.01)
        return op(*args, **kwargs or {})

    def __str__(self):
        return " ".join(self.events)


@contextmanager
def timeline(mesh):
    line = Timeline(is_late=mesh.rank == 0)
    original = dist.Work.wait

    def wait(*args):
        line.events.append("wait")
        return original(*args)

    dist.Work.wait = wait
    try:
        with line:
            yield line
    finally:
        dist.Work.wait = original


def step(model, ids):
    model.zero_grad()
    model.train()(ids, labels=ids, use_cache=False).loss.backward()
    return gradients(model)


def checked_step(mesh, target, ids, heads, split=False):
    model, reference = model_pair(mesh, "llama", heads, sequence_parallel=split)
    step(target.put(model), target.put(ids))  # the first also compares the ranks' inputs
    with timeline(mesh) as line:
        step(model, target.put(ids))
    target.check(tpa.full_gradients(model), lambda dtype: step(cast(reference, dtype), ids))
    return str(line)


def blocks(mesh, target, split):
    line = checked_step(mesh, target, tokens(1, 7), (6, 6), split)
    for count in (3, 2):  # attention's projections, and the MLP's, in each of two layers
        products = "mm " * count
        if split:
            assert len(re.findall(f"gather {products}wait {products}", line)) == 2, line
            assert line.count(f"gather {products}wait scatter {products}wait") == 2, line
        else:
            assert line.count(f"{products}reduce {products}wait") == 2, line

    layer = target.put(ColumnParallelLinear(8, 6, mesh=mesh, sequence_parallel=split))
    x = target.put(torch.randn(2, 6, 8))
    y = layer((split_sequence(x, mesh) if split else x).requires_grad_())
    with timeline(mesh) as alone:
        y.sum().backward()
    assert str(alone) == ("gather mm wait scatter mm wait" if split else "mm reduce mm wait")


@cases("size split", [(2, False), (3, True)], gpu=[(2, False), (2, True)])
def test_projections_multiply_while_their_inputs_and_gradients_travel(target, size, split):
    target.run(size, blocks, split, shared_memory=False)


def heads_in_turn(mesh, target):
    line = checked_step(mesh, target, tokens(2, 12), (6, 3))
    line = " ".join(re.findall(r"gather|scatter|wait|attend(?: attend)*", line))
    line = re.sub("attend( attend)+", "attend", line)
    assert line.count("gather wait gather attend wait gather attend wait attend") == 2, line
    backward = (
        "gather gather wait attend scatter gather wait attend wait scatter wait attend "
        "wait scatter wait"
    )
    assert line.count(backward) == 2, line


@cases("", [()], gpu=[()])
def test_under_cp_the_next_heads_travel_while_these_attend(target):
    target.run(2, heads_in_turn, cp=2, shared_memory=False)


def hooked_on_one_rank(mesh, target, split):
    model, reference = model_pair(mesh, sequence_parallel=split)
    ids = tokens(1, 7)
    seen = []
    for _ in range(2):
        with traced() as plain:
            step(target.put(model), target.put(ids))
    if mesh.rank == 0:
        first, second = model.model.layers
        first.self_attn.register_forward_hook(lambda *_: seen.append("forward"))
        second.mlp.up_proj.register_full_backward_pre_hook(lambda *_: seen.append("backward"))
    with traced() as hooked:
        step(model, target.put(ids))
    assert hooked == plain
    assert seen == (["forward", "backward"] if mesh.rank == 0 else [])
    target.check(tpa.full_gradients(model), lambda dtype: step(cast(reference, dtype), ids))


@cases("split", [False, True], gpu_float32=[True])
def test_a_hook_on_one_rank_is_called_and_leaves_the_collectives_as_they_were(target, split):
    target.run(3, hooked_on_one_rank, split)
