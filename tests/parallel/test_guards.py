"""Other code takes a sharded model for a whole one."""

import os
import warnings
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
from tests.targets import cases
from tests.training import OwnModel, adam, micro_batches
from tp_attention.parallel.group import Group


def needs(module, *values):
    return pytest.param(*values, marks=pytest.mark.skipif(not find_spec(module), reason=f"needs {module}"))


def wrap(model, how, folder):
    if how == "DDP":
        DistributedDataParallel(model)
    elif how == "accelerate":
        import accelerate

        accelerate.Accelerator(cpu=True).prepare(model)
    elif how == "Trainer":
        rows = [{"input_ids": ids, "labels": ids} for ids in tokens(4, 8)]
        transformers.Trainer(model, transformers.TrainingArguments(folder, use_cpu=True), train_dataset=rows).train()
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
        needs("accelerate", "accelerate", "tpa.data_parallel"),
        needs("accelerate", "Trainer", "tpa.Trainer"),
        needs("deepspeed", "ZeRO-1", "tpa.initialize_deepspeed"),
        needs("deepspeed", "ZeRO-3", "tpa.initialize_deepspeed"),
    ],
)
def test_a_wrapper_over_all_ranks_is_refused_before_it_overwrites_a_shard(how, advice, tmp_path):
    run_ranks(2, wrapped_wrongly, how, advice, tmp_path)


def saved_with_a_state_dict(mesh, folder):
    model = tpa.parallelize(tiny_model(), mesh)
    with pytest.raises(ValueError, match=r"use tpa\.Trainer"):
        model.save_pretrained(folder, state_dict=model.state_dict())


def test_saving_one_ranks_state_dict_is_refused_and_names_our_trainer(tmp_path):
    run_ranks(2, saved_with_a_state_dict, tmp_path)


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


def drifting(mesh, target, fault):
    model = tpa.parallelize(OwnModel() if fault == "own model" else tiny_model(), mesh).to(mesh.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(8):
            ids = tokens(2, 9, step).to(mesh.device)
            if fault == "head":
                (model.model(ids)[0] @ model.lm_head.weight.T).logsumexp(-1).mean().backward()
            else:
                model(input_ids=ids, labels=ids, num_items_in_batch=16)["loss"].backward()
            if fault in ("clip", "own model"):
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return [str(each.message) for each in caught if "drifted" in str(each.message)]


@cases("fault", ["clip", "head", "own model", "none"], gpu_float32=["clip", "none"])
def test_copies_that_drift_apart_get_one_warning_with_the_likely_causes(target, fault):
    for messages in target.run(2, drifting, fault):
        assert len(messages) == (fault != "none")
        assert all("tpa.clip_grad_norm_" in message and "lm_head.weight" in message for message in messages)


def rightly(mesh, shard):
    warnings.filterwarnings("error", ".*drifted")
    model = tpa.parallelize(tiny_model(heads=(3, 1)), mesh)
    own = DistributedDataParallel(model, process_group=mesh.dp.process_group(mesh.device)) if not shard else None
    model = own or tpa.data_parallel(model, mesh, shard=True)
    optimizer, passes, gather = torch.optim.AdamW(model.parameters(), lr=1e-3), [], Group.gather_objects
    for number in range(1, 34):
        Group.gather_objects = lambda *args, number=number: passes.append(number) or gather(*args)
        ids = tokens(2, 9, 100 * mesh.dp_rank + number)
        model.train()(ids, labels=ids).loss.backward()
        tpa.clip_grad_norm_(model, 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return sorted(set(passes))


@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_right_training_on_three_replicas_is_not_warned_and_only_passes_1_2_4_and_so_on_compare(shard):
    assert run_ranks(6, rightly, shard, tp=2)[0] == [1, 2, 4, 8, 16, 32]


def with_optimizer(mesh, folder):
    class Mine(torch.optim.Adafactor):
        pass

    model = tpa.parallelize(tiny_model(), mesh)
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    arguments = transformers.TrainingArguments(folder, use_cpu=True, max_steps=1, save_strategy="no")
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens(4, 8)]
    for kind in (torch.optim.Muon, transformers.Adafactor, Mine):
        for given in ({"optimizers": (kind(matrices), None)}, {"optimizer_cls_and_kwargs": (kind, {})}):
            with pytest.raises(ValueError, match=r"(Muon|Adafactor) works on whole tensors"):
                tpa.Trainer(model, arguments, **given)
    trainer = tpa.Trainer(model, arguments, train_dataset=rows)
    trainer.optimizer = Mine(matrices)
    with pytest.raises(ValueError, match="Adafactor works on whole tensors"):
        trainer.train()
    tpa.Trainer(model, arguments, train_dataset=rows, optimizer_cls_and_kwargs=(torch.optim.NAdam, {})).train()


@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
def test_trainer_refuses_an_optimizer_that_is_not_element_wise_however_it_comes(tmp_path):
    run_ranks(2, with_optimizer, tmp_path)
