"""Seeded damage to each format that we write: never a traceback, and never a silent load."""

import json
import random
import resource
import signal
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tp_attention as tpa
from tests.models import tiny_model, tokens
from tests.ranks import run_ranks
from tests.test_zero import configured, fit_engine, start
from tests.training import adam, fit
from tp_attention.launch.data_sets.corpus import pack
from tp_attention.launch.data_sets.packing import Recipe
from tp_attention.launch.training.settings import SHIPPED
from tp_attention.parallel.saving import checksums

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")


def damaged(paths, rounds):
    """Yield each path several times, while it is truncated, zeroed, or has one bit flipped.

    Half of the flips are in the header.
    """
    draw = random.Random(0)
    for path in sorted(paths):
        good = path.read_bytes()
        versions = [b"", good[:-1], bytes(len(good))]
        for index in range(rounds):
            bad = bytearray(good)
            reach = min(len(good), 1500) if index % 2 else len(good)
            bad[draw.randrange(reach)] ^= 1 << draw.randrange(8)
            versions.append(bad)
        for bad in versions:
            path.write_bytes(bad)
            yield path
        path.write_bytes(good)


def assert_refused(paths, rounds, load):
    assert paths
    for path in damaged(paths, rounds):
        with pytest.raises((ValueError, OSError)) as caught:
            load()
        assert str(path) in str(caught.value)
    load()


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".py"]


def sharded(mesh=None):
    return tpa.parallelize(tiny_model("qwen3"), mesh or tpa.Mesh())


def filled(model, dtype=None):
    cache = tpa.ShardedCache(model, 16, 2, dtype)
    with torch.no_grad():
        model(tokens(2, 12), past_key_values=cache)
    return cache


def test_a_checkpoint(tmp_path):
    model = sharded()
    optimizer = adam(model)
    fit(model, optimizer, range(1), tpa.Mesh())
    tpa.save_checkpoint(tmp_path, model, optimizer, extra={checksums.SEAL: "12345678"})
    assert_refused(files_in(tmp_path), 200, lambda: tpa.load_checkpoint(tmp_path, model, optimizer))


def on_every_rank(mesh, folder):
    model = sharded(mesh)
    tpa.save_checkpoint(folder, model)
    (path,) = folder.glob("*/__1_0.distcp")
    if mesh.rank == 0:
        path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(ValueError, match=r"__1_0\.distcp is damaged"):
        tpa.load_checkpoint(folder, model)


def test_every_rank_hears_of_damage_to_a_file_that_another_checks(tmp_path):
    run_ranks(3, on_every_rank, tmp_path)


@pytest.mark.parametrize("dtype", [None, torch.float8_e4m3fn])
def test_a_saved_cache(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_CHUNK", 499 if dtype else 1 << 24)
    cache = filled(sharded(), dtype)
    cache.save(tmp_path / "kv", {checksums.SEAL: checksums.BLANK})
    assert_refused([tmp_path / "kv"], 300, lambda: cache.load(tmp_path / "kv"))


def test_a_seal_that_lies_across_two_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_CHUNK", 5)
    path = tmp_path / "file.json"
    checksums.write_manifest(path, {"version": 2})
    assert_refused([path], 200, lambda: checksums.read_versioned(path, "test", 2))


@pytest.mark.parametrize(
    "change",
    [
        {"length": 10**12},
        {"length": -1},
        {"length": 11},
        {"batch_size": 1},
        {"notes": 3},
        {"version": "1"},
    ],
)
def test_a_cache_header_that_does_not_fit_is_refused_even_with_a_right_checksum(change, tmp_path):
    cache = filled(sharded())
    path = tmp_path / "kv"
    cache.save(path)
    header = json.loads(safe_open(path, "pt").metadata()["tp-attention cache"]) | change
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    save_file(
        tensors, path, {"tp-attention cache": json.dumps(header), checksums.SEAL: checksums.BLANK}
    )
    checksums.seal(path)
    with pytest.raises(ValueError, match=r"is damaged|more than max_tokens"):
        cache.load(path)
    assert cache.get_seq_length() == 12


def test_the_token_file_is_named_and_made_anew(offline_folder, tmp_path, capsys):
    sources = [str(SHIPPED / "sample-eval.jsonl")]
    recipe = Recipe(transformers.AutoTokenizer.from_pretrained(offline_folder), 64)
    path = pack(sources, recipe, tmp_path)
    good = path.read_bytes()
    for _ in damaged([path], 30):
        assert pack(sources, recipe, tmp_path).read_bytes() == good
        assert f"{path} is damaged" in capsys.readouterr().err


def deepspeeds(mesh, folder):
    engine = start(mesh, sharded(mesh), configured(2))
    fit_engine(engine, range(1), mesh)
    engine.save_checkpoint(folder)
    assert_refused(files_in(folder), 60, lambda: engine.load_checkpoint(folder))


@needs_deepspeed
def test_a_deepspeed_checkpoint(tmp_path):
    run_ranks(1, deepspeeds, tmp_path)


@contextmanager
def full_disk(is_full):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]) if is_full else limits)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def saves_on_a_full_disk(mesh, folder):
    from peft import LoraConfig

    cache = filled(sharded(mesh))
    engine = start(mesh, sharded(mesh), configured(1))
    adapted = tpa.get_peft_model(sharded(mesh), LoraConfig())
    for rank, save in [
        (0, lambda: cache.save(folder / "kv")),
        (0, lambda: adapted.save_pretrained(folder / "adapter")),
        (0, lambda: engine.save_16bit_model(folder / "weights")),
        (0, lambda: engine.save_checkpoint(folder / "zero", "same tag")),
        (1, lambda: engine.save_checkpoint(folder / "zero", "same tag")),
        (1, lambda: tpa.save_checkpoint(folder / "ours", adapted)),
    ]:
        save()
        before = {path: path.read_bytes() for path in files_in(folder)}
        fit_engine(engine, range(1), mesh)
        with (
            full_disk(mesh.rank == rank),
            pytest.raises(OSError, match=f"cannot write {folder}.*too large"),
        ):
            save()
        mesh.world.gather_objects(None)
        assert before == {path: path.read_bytes() for path in files_in(folder)}
        mesh.world.gather_objects(None)


@needs_deepspeed
def test_a_full_disk_on_one_rank_is_named_on_all_and_changes_no_file(tmp_path):
    run_ranks(2, saves_on_a_full_disk, tmp_path)
