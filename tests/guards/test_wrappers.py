"""Wrappers take the ranks of a TP group for replicas."""

import os
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tp_attention as tpa
from tests.models import tiny_model, tokens
from tests.ranks import run_ranks
from tests.training import adam, micro_batches


def needs(module, *values):
    unless_installed = pytest.mark.skipif(not find_spec(module), reason=f"needs {module}")
    return pytest.param(*values, marks=unless_installed)


def wrap(model, how, folder):
    if how == "DDP":
        DistributedDataParallel(model)
    elif how == "accelerate":
        import accelerate

        accelerate.Accelerator(cpu=True).prepare(model)
    elif how == "Trainer":
        rows = [{"input_ids": ids, "labels": ids} for ids in tokens(4, 8)]
        arguments = transformers.TrainingArguments(folder, use_cpu=True)
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    else:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": int(how[-1])}}
        deepspeed.initialize(model=model, optimizer=adam(model), config=config)


def wrapped_wrongly(mesh, how, advice, folder):
    os.environ["DS_ACCELERATOR"] = "cpu"
    model = tpa.parallelize(tiny_model(), mesh)
    before = tpa.full_state_dict(model)
    with pytest.raises(ValueError, match=f"would mix up the shards.*{advice}"):
        wrap(model, how, folder)
    assert all(map(torch.equal, before.values(), tpa.full_state_dict(model).values()))


@pytest.mark.parametrize(
    ("how", "advice"),
    [
        ("DDP", "tpa.data_parallel"),
        needs("accelerate", "accelerate", "tpa.Accelerator"),
        needs("accelerate", "Trainer", "tpa.Trainer"),
        needs("deepspeed", "ZeRO-1", "tpa.initialize_deepspeed"),
        needs("deepspeed", "ZeRO-3", "tpa.initialize_deepspeed"),
    ],
)
def test_a_wrapper_over_all_ranks_is_refused_before_it_overwrites_a_shard(how, advice, tmp_path):
    run_ranks(2, wrapped_wrongly, how, advice, tmp_path)


def overwritten(mesh, how):
    model = tpa.parallelize(tiny_model(vocab_size=102), mesh).train()
    if how == "broadcast":
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)
    else:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match=r"shards.*tpa\.data_parallel"):
        model(**micro_batches(0)[0])


@pytest.mark.parametrize("how", ["broadcast", "fully_shard"])
def test_shards_that_were_mixed_in_another_way_stop_the_first_step(how):
    run_ranks(2, overwritten, how)
