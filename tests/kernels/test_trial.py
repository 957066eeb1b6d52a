"""The trial itself, on routes that are made for the purpose."""

import json
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import reload

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.ranks import run_ranks
from tp_attention.kernels import measure, trial, verdicts
from tp_attention.kernels.route import Case, Route, with_gradients

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Doubling(Route):
    name = "doubling"

    size: int = 8
    fast: object = field(default=lambda x: x + x, compare=False)

    def cases(self, scratch):
        for rows in (64, 65):
            x = scratch.normal(rows, self.size)
            yield Case(
                lambda x=x: with_gradients(self.fast, [x], x),
                lambda x=x: with_gradients(doubled, [x], x),
            )


def doubled(x):
    return 2 * x


def route(fast=lambda x: x + x, size=8):
    return Doubling(CPU, torch.float32, size, fast)


def wrong_last_row(x):
    return torch.cat([2 * x[:64], x[64:]])


def cannot_launch(x):
    raise RuntimeError("out of resource: shared memory\nand a long listing")


def no_memory(x):
    raise torch.OutOfMemoryError


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """One on which nothing has been tried."""
    monkeypatch.setenv(verdicts.FOLDER, str(tmp_path))
    monkeypatch.setattr(trial, "_reached", {})


def on_ranks(size, work, folder_of, **environment):
    """Give each rank the verdicts in `folder_of(rank)`, and its own entry of each variable."""

    def own(rank):
        variables = {name: values[rank] for name, values in environment.items()}
        return {verdicts.FOLDER: str(folder_of(rank))} | variables

    return run_ranks(size, work, timeout=20, env=own)


@contextmanager
def another_run(speedup=1.0):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial, "_reached", {})
        patch.setattr(measure, "speedup", lambda *_: speedup)
        yield


@pytest.mark.parametrize(
    ("fast", "why"),
    [
        (wrong_last_row, "it differs from its twin by"),
        (lambda x: 2.001 * x, "it differs from its twin by"),
        (lambda x: x * torch.nan, "it differs from its twin by inf"),
        (lambda x: x + x.detach(), "it differs from its twin by"),  # only in its gradient
        (cannot_launch, "it failed to run (RuntimeError: out of resource: shared memory)"),
    ],
)
def test_a_route_that_fails_is_dropped_with_one_line_and_stays_so_in_later_runs(fast, why, caplog):
    assert [trial.passes(route(fast)) for _ in range(3)] == [False] * 3
    (line,) = caplog.messages
    assert why in line and "doubling (float32, size=8)" in line and "\n" not in line
    assert trial.passes(route(size=16))  # another kind of call
    with another_run():
        assert not trial.passes(route(pytest.fail))
    assert caplog.messages == [line, line]
    verdicts.path_for(CPU).unlink()
    with another_run():
        assert trial.passes(route())


@pytest.mark.parametrize(("first", "later"), [(0.5, 2.0), (0.9, 0.5)])
def test_the_first_timing_decides_for_all_later_runs(first, later):
    for speedup in (first, later):
        with another_run(speedup):
            assert trial.passes(route()) == (first > trial.SLOWEST)
            assert trial.reached()[route()].speedup == first


def test_a_kind_of_call_that_many_layers_share_is_named_once_in_each_run(caplog):
    for runs in (1, 2):
        with another_run():
            assert "failed to run" in trial.why_dropped([route(cannot_launch)] * 30)
        assert len(caplog.messages) == runs


def test_a_route_that_passed_in_an_earlier_run_is_still_compared():
    assert trial.passes(route())
    with another_run():
        assert not trial.passes(route(cannot_launch))


def test_verdicts_belong_to_one_chip_and_one_set_of_versions(monkeypatch):
    assert not trial.passes(route(cannot_launch))
    stored = json.loads(verdicts.path_for(CPU).read_text())
    assert stored["version"] == 1 and stored["machine"]["torch"] == torch.__version__
    versions = verdicts._versions()
    for name, other in (
        ("name_of", lambda _: "NVIDIA L4"),
        ("_versions", lambda: versions | {"triton": "9"}),
    ):
        with another_run(), monkeypatch.context() as patch:
            patch.setattr(verdicts, name, other)
            assert trial.passes(route())


@pytest.mark.parametrize(
    "content", [b"", b'{"verdicts": {"doub', b"[]", b'{"verdicts": {"x": {"y": 1}}}', b"\xff"]
)
def test_a_damaged_file_is_written_anew(content):
    verdicts.path_for(CPU).write_bytes(content)
    assert trial.passes(route()) and verdicts.read(route()).reason is None


def test_a_folder_that_cannot_be_written_is_named_once(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv(verdicts.FOLDER, str(tmp_path / "file" / "folder"))
    assert trial.passes(route()) and trial.passes(route(size=16))
    (line,) = caplog.messages
    assert "cannot keep" in line and verdicts.FOLDER in line


@pytest.mark.parametrize(("fast", "twin"), [(no_memory, doubled), (doubled, cannot_launch)])
def test_a_lack_of_memory_or_a_failing_twin_drops_the_route_for_this_run_alone(
    fast, twin, monkeypatch, caplog
):
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "doubled", twin)
        assert not trial.passes(route(fast))
    assert "in this run: it could not be tried" in caplog.text
    with another_run():
        assert trial.passes(route())


def test_a_trial_leaves_the_random_state_alone_and_sees_none_of_the_callers_modes():
    state = torch.get_rng_state()
    x = torch.ones(3, requires_grad=True)

    def by_product(x):
        return x @ (2 * torch.eye(x.shape[1]))

    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        assert trial.passes(route(by_product))

    def layer(x):  # the recomputation, which has no trial in it, must save the same tensors
        assert trial.passes(route(by_product, size=16))
        return x.sin()

    checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, x.detach().cos()) and torch.equal(torch.get_rng_state(), state)


def test_nothing_is_tried_inside_a_trace_or_a_capture(monkeypatch):
    never = route(pytest.fail)

    def layer(x):
        return x + 1 if trial.passes(never) else x - 1

    assert torch.compile(layer, fullgraph=True, backend="eager")(torch.zeros(1)) == -1
    assert torch.vmap(layer)(torch.zeros(1)) == -1
    with monkeypatch.context() as patch:
        patch.setattr(trial, "_is_capturing", lambda _: True)
        assert not trial.passes(never)
    assert trial.passes(route())  # that was no verdict


def timed(mesh):
    reload(measure)  # with the real clock

    def slow(x):
        time.sleep(0.05)
        return x + x

    return trial.why_dropped([route(slow)])


def test_a_route_that_sleeps_is_found_slow_by_the_real_clock(tmp_path):
    assert "times as long as its twin" in on_ranks(1, timed, lambda _: tmp_path)[0]
    assert hasattr(torch.cuda, "_sleep")  # a GPU's timing needs it


def racing(mesh):
    def speedup(*_):
        mesh.world.gather_objects(None)  # all have looked for a verdict, and none has kept one
        return 0.5 + mesh.rank

    measure.speedup = speedup
    return trial.passes(route())


def test_processes_that_time_a_route_at_once_all_take_the_first_verdict(tmp_path):
    assert len(set(on_ranks(3, racing, lambda _: tmp_path))) == 1


def summing(mesh):
    """Try a route that is a collective.

    Only rank 0 has a verdict for it on disk, and only rank 1 gets a wrong sum.
    """
    if mesh.rank == 0:
        verdicts.keep(route(), verdicts.Verdict(speedup=2.0), replaces=False)
    reload(measure)

    def fast(x):
        mesh.tp.all_reduce(x.detach())
        return (2 + mesh.rank) * x

    return trial.why_dropped([route(fast)], mesh.tp.gather_objects), trial.passes(route())


def test_ranks_try_a_collective_route_in_step_and_reach_one_verdict(tmp_path):
    first, second = on_ranks(2, summing, lambda rank: tmp_path / str(rank))
    assert first == second and "differs" in first[0] and not first[1]


def switched(mesh):
    return trial.why_dropped([route()])


def test_the_switch_takes_only_0_and_1(tmp_path):
    reasons = on_ranks(2, switched, lambda _: tmp_path, TP_ATTENTION_KERNELS=["0", "1"])
    assert reasons == ["TP_ATTENTION_KERNELS=0", None]
    with pytest.raises(AssertionError, match="TP_ATTENTION_KERNELS must be 0 or 1, got 'off'"):
        on_ranks(1, switched, lambda _: tmp_path, TP_ATTENTION_KERNELS=["off"])
