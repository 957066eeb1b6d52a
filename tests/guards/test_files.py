"""A state dict of shards serves in memory, and reaches no file."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import tp_attention as tpa
from tests.guards.test_updates import backward
from tests.models import close, model_pair, tiny_model
from tests.ranks import run_ranks
from tests.targets import cases

REFUSED = {
    "expected_exception": ValueError,
    "match": r"only this rank's shards.*tpa\.full_state_dict",
}


def saving(mesh, target, folder):
    model = target.put(tpa.parallelize(tiny_model(), mesh))
    optimizer = torch.optim.AdamW(model.parameters())
    backward(model)
    optimizer.step()
    state = model.state_dict()
    copies = {name: x.detach().cpu().clone().half() for name, x in state.items()}
    if mesh.rank == 0:
        file = folder / "file"
        file.write_text("an earlier save")
        for value in (
            state,
            {"model": state, "step": 1},
            copy.deepcopy(state),
            copies,
            optimizer.state_dict(),
        ):
            with pytest.raises(**REFUSED):
                torch.save(value, file)
            with pytest.raises(**REFUSED):
                pickle.dumps(value)
        for save in (
            lambda: safetensors.torch.save_file(copies, file),
            lambda: safetensors.torch.save_model(model, file),
            lambda: np.savez(file, **{name: x.numpy() for name, x in copies.items()}),
        ):
            with pytest.raises(**REFUSED):
                save()
        assert file.read_text() == "an earlier save"
    process_group = mesh.world.process_group(torch.device("cpu"))
    for save in (dcp.save, lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result()):
        with pytest.raises((dcp.CheckpointException, ValueError), match="only this rank's shards"):
            save(state, checkpoint_id=folder / "dcp", process_group=process_group)
    assert not list(folder.glob("dcp/*"))
    with pytest.raises(ValueError, match=r"only this rank's shards.*use tpa\.Trainer"):
        model.save_pretrained(folder, state_dict=state)

    whole = tpa.full_state_dict(model)
    torch.save(whole, folder / f"whole {mesh.rank}")
    close(torch.load(folder / f"whole {mesh.rank}"), whole)


@cases("ranks", [2, 3], gpu_float32=[2])
def test_no_way_of_saving_takes_the_shards_and_an_earlier_file_stays(target, ranks, tmp_path):
    target.run(ranks, saving, tmp_path)


def fully_sharded(mesh):
    model = tpa.data_parallel(tpa.parallelize(tiny_model(), mesh), mesh, shard=True)
    with pytest.raises(**REFUSED):
        model.state_dict()


def test_under_fsdp2_the_state_dict_itself_is_refused():
    run_ranks(4, fully_sharded, tp=2)


def in_memory(mesh):
    model, reference = model_pair(mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    best = copy.deepcopy(model.state_dict())
    average = {name: 0.5 * x + 0.5 * x.clone() for name, x in best.items()}
    backward(model)
    optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for state, assign in ((best, False), (average, True)):
        optimizer.step()
        model.load_state_dict(state, assign=assign)
        close(tpa.full_state_dict(model), reference.state_dict())
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    assert pickle.loads(pickle.dumps(best["lm_head.weight"].norm())) == model.lm_head.weight.norm()


def test_copies_and_averages_of_a_state_dict_load_back():
    run_ranks(3, in_memory)
