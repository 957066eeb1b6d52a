"""A program that has done its work exits with 0, however late gloo's workers are."""

import sys

import pytest

from tests.launch.commands import finish, start
from tp_attention.launch.ranks import host_store

pytestmark = pytest.mark.slow

PROGRAM = """
import threading
import time

import torch
import torch.distributed as dist

import tp_attention as tpa
from tests.models import model_pair

{set_up}
kept = dist.group.WORLD  # as DeepSpeed does, so that the group's workers outlive the mesh
worker_has_begun = threading.Event()


class SlowToFree:
    def __del__(self):
        if threading.current_thread() is threading.main_thread():
            return
        worker_has_begun.set()
        end = time.monotonic() + 0.5
        while time.monotonic() < end:
            pass
        print("freed by a worker")


# Whether a worker is the last to let go of the tensor is a race, so try until one is.
while not worker_has_begun.wait(0.1):
    x = torch.ones(1 << 20)
    x.attachment = SlowToFree()
    dist.all_reduce(x, async_op=True)
    del x
"""

WITH_DEEPSPEED = """
model, _ = model_pair(tpa.Mesh())
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
optimizer = torch.optim.AdamW(model.parameters())
tpa.initialize_deepspeed(model=model, optimizer=optimizer, config=config)
"""


def assert_waits_for_the_worker(set_up, **environment):
    outcome = finish(start(sys.executable, "-c", PROGRAM.format(set_up=set_up), **environment))
    assert outcome.status == 0, outcome.err
    assert "freed by a worker" in outcome.out


def test_a_launched_rank_waits_for_a_worker_that_is_freeing_a_tensor():
    _store, shared = host_store(1)
    assert_waits_for_the_worker("tpa.init()", **shared, RANK="0", LOCAL_RANK="0")


def test_so_does_a_plain_process_whose_group_was_made_for_deepspeed():
    assert_waits_for_the_worker(WITH_DEEPSPEED)
