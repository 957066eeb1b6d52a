import json
import os
import pickle
import resource
import signal
import time
from contextlib import nullcontext

import pytest
import torch

import tp_attention as tpa
from tests.models import close, tiny_model
from tests.ranks import run_ranks
from tests.targets import CPU, cases
from tests.training import adam, fit
from tp_attention.parallel.communication import agreement
from tp_attention.parallel.saving import boxes
from tp_attention.parallel.saving import manifest as manifests


def start(mesh, fsdp=False, family="phi3", **changes):
    model = tiny_model(family, tie_word_embeddings=True, **changes)
    model = tpa.parallelize(model, mesh).to(mesh.device)
    model = tpa.data_parallel(model, mesh, shard=fsdp)
    return model, adam(model, fused=mesh.device.type == "cuda")


def go_on(mesh, target, folder, fsdp, saves, dropout=0.0):
    model, optimizer = start(mesh, fsdp, attention_dropout=dropout, resid_pdrop=dropout)
    torch.manual_seed(mesh.dp_rank + saves)
    if saves:
        fit(model, optimizer, range(2), mesh, dtype=target.dtype)
        tpa.save_checkpoint(folder, model, optimizer, extra={"step": 2})
    else:
        optimizer.param_groups[0]["lr"] = 9.0
        assert tpa.load_checkpoint(folder, model, optimizer) == {"step": 2}
    history = fit(model, optimizer, range(2, 4), mesh, dtype=target.dtype)
    return history, tpa.full_state_dict(model), torch.rand(9, device=mesh.device).cpu()


@pytest.mark.parametrize(
    ("tp", "fsdp"), [pytest.param(4, False, marks=pytest.mark.slow), (2, True)]
)
def test_a_checkpoint_of_four_ranks_goes_on_at_any_layout(tp, fsdp, tmp_path):
    unbroken = CPU.run(4, go_on, tmp_path, fsdp, True, tp=tp)[0]
    assert len(list(tmp_path.glob("shards-*/*.distcp"))) == 4
    for size, tp, fsdp in [(3, 3, False), (1, 1, False), (2, 1, True), (6, 3, True)]:
        history, state, _ = CPU.run(size, go_on, tmp_path, fsdp, False, tp=tp)[0]
        close(history, unbroken[0])
        close(state, unbroken[1])
        assert torch.equal(state["lm_head.weight"], state["model.embed_tokens.weight"])


@cases(
    "ranks tp fsdp", [(4, 2, False), (4, 2, True)], gpu=[(1, 1, False)], gpu_float32=[(2, 1, True)]
)
def test_a_resumed_run_with_dropout_equals_the_unbroken_one(target, ranks, tp, fsdp, tmp_path):
    unbroken = target.run(ranks, go_on, tmp_path, fsdp, True, 0.2, tp=tp)[0]
    resumed = target.run(ranks, go_on, tmp_path, fsdp, False, 0.2, tp=tp)[0]
    assert torch.equal(resumed[2], unbroken[2])
    assert torch.equal(resumed[0][0, 0], unbroken[0][0, 0])
    if target.device == "cpu":  # a GPU's backward adds in no fixed order
        assert all(torch.equal(unbroken[1][name], resumed[1][name]) for name in unbroken[1])


def test_every_file_of_a_checkpoint_is_on_disk_in_full_before_the_old_one_goes(
    tmp_path, monkeypatch
):
    model, _ = start(tpa.Mesh())
    synced = {}
    fsync = os.fsync

    def note(descriptor):
        if len(list(tmp_path.glob("shards-*"))) == 2:
            synced[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size
        fsync(descriptor)

    tpa.save_checkpoint(tmp_path, model)
    monkeypatch.setattr(os, "fsync", note)
    tpa.save_checkpoint(tmp_path, model)
    files = [path.stat() for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) == 3
    assert all(synced.get(file.st_ino) == file.st_size for file in files)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def interrupted(mesh, folder, fault):
    model, optimizer = start(mesh)
    tpa.save_checkpoint(folder, model, optimizer, extra="good")
    model.module.save_pretrained(folder / "export")
    fit(model, optimizer, range(1), mesh)
    if fault == "full disk":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        if mesh.rank == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(OSError, match="cannot write"):
            model.module.save_pretrained(folder / "export")
        with pytest.raises(OSError, match=r"cannot write.*too large"):
            tpa.save_checkpoint(folder, model, optimizer)
        return
    if mesh.rank == 0 and fault == "killed writing":
        boxes._Saver.resolve_data = die
    if mesh.rank == 0 and fault == "killed committing":
        manifests.sync = die
    with pytest.raises(RuntimeError):
        tpa.save_checkpoint(folder, model, optimizer)


@pytest.mark.parametrize("fault", ["killed writing", "killed committing", "full disk"])
def test_a_failed_save_leaves_the_last_good_checkpoint(fault, tmp_path, monkeypatch):
    run_ranks(2, interrupted, tmp_path, fault, may_die=True)
    model, optimizer = start(tpa.Mesh())
    fit(model, optimizer, range(1), tpa.Mesh())
    assert tpa.load_checkpoint(tmp_path, model, optimizer) == "good" and not optimizer.state
    expected = dict(tiny_model("phi3", tie_word_embeddings=True).state_dict())
    close(tpa.full_state_dict(model), expected)
    close(tpa.full_state_dict(tpa.from_pretrained(tmp_path / "export", tpa.Mesh())), expected)

    folder_counts = []
    resolve_data = boxes._Saver.resolve_data

    def count_folders(*args):
        folder_counts.append(len(list(tmp_path.glob("shards-*"))))
        return resolve_data(*args)

    monkeypatch.setattr(boxes._Saver, "resolve_data", count_folders)
    tpa.save_checkpoint(tmp_path, model)
    assert max(folder_counts) == 2
    assert len(list(tmp_path.glob("shards-*"))) == 1


@pytest.mark.parametrize("fate", ["deleted", "damaged", "copied"])
def test_a_save_deletes_no_shards_but_those_that_it_replaces(fate, tmp_path):
    model, _ = start(tpa.Mesh())
    path = tmp_path / "checkpoint.json"
    tpa.save_checkpoint(tmp_path, model, extra="first")
    text = path.read_text()
    if fate == "deleted":
        path.unlink()
    elif fate == "damaged":
        path.write_text("mine")
    else:
        (tmp_path / "best.json").write_text(text)
    with pytest.warns(UserWarning, match="moved to") if fate == "damaged" else nullcontext():
        for _ in range(2):
            tpa.save_checkpoint(tmp_path, model)
    if fate == "damaged":
        assert (tmp_path / "earlier-1" / path.name).read_text() == "mine"
    path.write_text(text)
    assert tpa.load_checkpoint(tmp_path, model) == "first"
    assert len(list(tmp_path.glob("shards-*"))) == 2


class Evil:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def damage(folder, fault):
    path = folder / "checkpoint.json"
    manifest = json.loads(path.read_text())
    (data,) = folder.glob("shards-*")
    shard = data / "__0_0.distcp"
    if fault == "truncated":
        shard.write_bytes(shard.read_bytes()[:-1])
    if fault == "overwritten":
        shard.write_bytes(shard.read_bytes()[:-9000] + bytes(9000))
    if fault == "missing":
        shard.unlink()
    if fault == "pickle":
        manifest["files"][".metadata"] = (data / ".metadata").write_bytes(pickle.dumps(Evil()))
    # Format 1 has no checksums, and only there do the other checks matter.
    del manifest["checksums"]
    del manifest["tp-attention checksum"]
    path.write_text(json.dumps(manifest | {"version": 3 if fault == "newer" else 1}))
    if fault == "no manifest":
        path.unlink()


@pytest.mark.parametrize(
    ("fault", "changes", "message"),
    [
        ("truncated", {}, r"__0_0\.distcp is truncated"),
        ("overwritten", {}, "is damaged"),
        ("missing", {}, r"incomplete: .*__0_0\.distcp"),
        ("no manifest", {}, "no complete checkpoint"),
        ("newer", {}, "format 3"),
        ("pickle", {}, "asks for posix.mkdir"),
        (None, {"intermediate_size": 51}, r"gate_proj\.weight has shape \(50, 36\)"),
        (None, {"num_hidden_layers": 3}, r"lacks model\.layers\.2"),
        (None, {"num_hidden_layers": 1}, r"has no model\.layers\.1"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name_before_any_weight_changes(
    fault, changes, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model, optimizer = start(tpa.Mesh())
    fit(model, optimizer, range(1), tpa.Mesh())
    tpa.save_checkpoint(tmp_path, model, optimizer)
    damage(tmp_path, fault)
    model, optimizer = start(tpa.Mesh(), **changes)
    before = tpa.full_state_dict(model)
    with pytest.raises((ValueError, OSError), match=message):
        tpa.load_checkpoint(tmp_path, model, optimizer)
    after = tpa.full_state_dict(model)
    assert all(torch.equal(after[name], before[name]) for name in after)
    assert not (tmp_path / "ran").exists()


def test_an_optimizer_that_does_not_fit_is_refused(tmp_path):
    model, optimizer = start(tpa.Mesh())
    tpa.save_checkpoint(tmp_path, model, optimizer)
    factored = torch.optim.Adafactor(model.parameters())
    with pytest.raises(ValueError, match="AdamW, not of Adafactor"):
        tpa.load_checkpoint(tmp_path, model, factored)
    with pytest.raises(ValueError, match="other parameters"):
        tpa.load_checkpoint(tmp_path, model, adam(model.model.layers))


def test_tensors_among_an_optimizers_settings_come_back_as_tensors(tmp_path):
    def with_tensors(model, *values):
        rate, *betas = map(torch.tensor, values)
        return torch.optim.Adam(model.parameters(), rate, tuple(betas))

    model = start(tpa.Mesh())[0]
    optimizer = with_tensors(model, 1e-2, 0.8, 0.9)
    fit(model, optimizer, range(1), tpa.Mesh())
    tpa.save_checkpoint(tmp_path, model, optimizer)
    expected = fit(model, optimizer, range(1, 3), tpa.Mesh())
    optimizer = with_tensors(model, 1.0, 0.1, 0.1)
    tpa.load_checkpoint(tmp_path, model, optimizer)
    assert all(map(torch.is_tensor, optimizer.param_groups[0]["betas"]))
    assert torch.equal(fit(model, optimizer, range(1, 3), tpa.Mesh()), expected)


def only_on_rank_zero(mesh, folder):
    model = start(mesh)[0].module
    mesh.timeout = 0.2
    if mesh.rank == 0:
        for call in (
            lambda: tpa.save_checkpoint(folder, model),
            lambda: model.save_pretrained(folder),
            lambda: tpa.full_state_dict(model),
        ):
            with pytest.raises(RuntimeError, match="every rank must call"):
                call()


def test_saving_on_one_rank_only_is_an_error_and_no_hang(tmp_path):
    run_ranks(2, only_on_rank_zero, tmp_path)


def slow_then_gone(mesh):
    agreement.ROLL_CALL_SECONDS = 0.1
    model = start(mesh)[0]
    if mesh.rank == 0:
        time.sleep(1)
        tpa.full_state_dict(model)
        os._exit(0)
    with pytest.warns(UserWarning, match=r"still waiting for ranks \[0\]"):
        assert tpa.full_state_dict(model)
    with pytest.raises(RuntimeError, match=r"every rank must call.*ranks \[0\] have exited"):
        tpa.full_state_dict(model)
    return True


def test_a_slow_rank_is_waited_for_with_a_warning_and_one_that_has_exited_is_not():
    assert run_ranks(2, slow_then_gone, may_die=True, limit=60)[1]
