"""The device and dtype as a parameter of a test, and what counts as equal there."""

from contextlib import nullcontext
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch
from numpy.lib import NumpyVersion
from torch.nn.attention import SDPBackend, sdpa_kernel

import tp_attention as tpa
from tests import replay
from tests.models import close
from tests.ranks import run_ranks
from tp_attention.kernels import trial

HEAD_SIZES = (64, 80, 96, 128, 256)
FLOAT32_ERROR, TIMES_THEIRS = 1e-4, 3


class Target(NamedTuple):
    device: str = "cpu"
    dtype: torch.dtype | None = None  # None: as the test builds it
    interpreted: bool = (
        False  # kernels run in Triton's interpreter, and steps replay from a recording
    )

    def __str__(self):
        words = ["interpreted" if self.interpreted else self.device, *filter(None, [self.dtype])]
        return "-".join(map(str, words)).replace("torch.", "")

    def rehearsal(self):
        return Target(
            "cpu", self.dtype, self.dtype == torch.float32
        )  # the interpreter has no bfloat16

    @property
    def replays(self):
        return self.device == "cuda" or self.interpreted

    @property
    def is_narrow(self):
        return self.dtype == torch.bfloat16

    def put(self, x):
        if isinstance(x, dict):
            return {name: self.put(value) for name, value in x.items()}
        if isinstance(x, torch.nn.Module) or (torch.is_tensor(x) and x.is_floating_point()):
            return x.to(self.device, self.dtype)
        return x.to(self.device) if torch.is_tensor(x) else x

    def kernels(self):
        """On a GPU, SDPA must never fall to its quadratic math backend."""
        fused = [
            SDPBackend.FLASH_ATTENTION,
            SDPBackend.EFFICIENT_ATTENTION,
            SDPBackend.CUDNN_ATTENTION,
        ]
        return sdpa_kernel(fused) if self.device == "cuda" else nullcontext()

    def environment(self, size, rank):
        if (
            self.device == "cuda" and size > torch.cuda.device_count()
        ):  # NCCL must take them for separate hosts
            return {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_HOSTID": f"host{rank}"}
        return {"TRITON_INTERPRET": "1"} if self.interpreted else {}

    def run(self, size, work, *args, apart=False, may_drop=False, **options):
        """The results of `work(mesh, target, *args)` by rank.

        On a GPU the ranks must also end cleanly.

        Unless it `may_drop` one, no route may fail its trial: the twin would hide that from the
        test.
        """
        if self.interpreted and not has_interpreter():
            pytest.skip("needs Triton, whose interpreter in 3.6 needs numpy below 2.4")
        if (
            self.device == "cuda" and size == 1 and not apart
        ):  # starting CUDA takes longer than a case
            return [_prepared(tpa.init(device="cuda"), self, may_drop, work, *args)]
        options = {
            "closes": self.dtype is not None,
            "env": lambda rank: self.environment(size, rank),
        } | options
        return run_ranks(
            size, _prepared, self, may_drop, work, *args, device=self.device, **options
        )

    def check(self, actual, reference):
        """`reference(None)` is the exact tensor or dict.

        `reference(dtype)` is what the same gives in that dtype.

        With a dtype, each tensor's error is measured by its norm: in float32 against a fixed share
        of the tensor, and in bfloat16 against the error that the reference itself makes.
        """
        exact = reference(None)
        if self.dtype is None:
            return close(actual, exact)
        actual, exact = _named(actual), _named(exact)
        assert actual.keys() == exact.keys(), actual.keys() ^ exact.keys()
        whole = sum(x.square().sum() for x in exact.values()).sqrt().clamp(min=1e-30)
        theirs, share = dict.fromkeys(exact, 0), FLOAT32_ERROR
        if self.is_narrow:
            theirs = {
                name: (x - exact[name]).norm() for name, x in _named(reference(self.dtype)).items()
            }
            share = sum(error**2 for error in theirs.values()).sqrt() / whole
        for name, x in exact.items():
            size = max(
                x.norm(), 0.1 * whole / len(exact) ** 0.5
            )  # a gradient that is zero in theory is all rounding
            error, allowed = (actual[name] - x).norm(), max(theirs[name], share * size)
            allowed *= TIMES_THEIRS if self.is_narrow else 1
            assert actual[name].shape == x.shape and error <= allowed, (
                f"{name} is off by {error}, over {allowed}"
            )


CPU, INTERPRETED = Target(), Target(interpreted=True)
GPUS = Target("cuda", torch.float32), Target("cuda", torch.bfloat16)


class Slow(tuple):
    """The values of a case that only `-m slow` runs."""


class Exhaustive(Slow):
    """The values of a slow case that CI leaves to `.ci/run --all`."""


def slow_unless(quick, all_cases):
    """Return the quick cases, and the others as slow ones of which CI takes every third."""
    all_cases = list(all_cases)
    others = [case for case in all_cases if case not in quick]
    slow = [Exhaustive(case) if index % 3 else Slow(case) for index, case in enumerate(others)]
    return [case for case in all_cases if case in quick] + slow


def sampled(names):
    """Return parameters for a long list of like cases, of which CI takes every fourth."""
    return [
        pytest.param(name, marks=[pytest.mark.exhaustive] if index % 4 else [])
        for index, name in enumerate(sorted(names))
    ]


def cases(names, cpu=(), *, interpreted=(), gpu=(), gpu_float32=(), gpu_bfloat16=()):
    """Parametrize `target` and `names` for each kind of target. `gpu` runs in both dtypes."""
    names, rows = names.split(), []
    by_target = {
        CPU: cpu,
        INTERPRETED: interpreted,
        GPUS[0]: [*gpu, *gpu_float32],
        GPUS[1]: [*gpu, *gpu_bfloat16],
    }
    for target, chosen in by_target.items():
        for values in chosen:
            # In float32 a rehearsal is interpreted, so CI takes the quicker one in bfloat16.
            is_rehearsed_twice = target == GPUS[0] and values in gpu
            has_mark = {
                "gpu": target in GPUS,
                "slow": isinstance(values, Slow),
                "exhaustive": isinstance(values, Exhaustive) or is_rehearsed_twice,
            }
            marks = [getattr(pytest.mark, name) for name in has_mark if has_mark[name]]
            is_bare = len(names) == 1 and not isinstance(values, Slow)
            values = (target, *([values] if is_bare else values))
            rows.append(
                pytest.param(
                    *values, marks=marks, id="-".join(map(str, values)).replace("torch.", "")
                )
            )
    return pytest.mark.parametrize(["target", *names], rows, indirect=["target"])


def has_interpreter():
    return find_spec("triton") and not (
        version("triton")[:4] == "3.6." and NumpyVersion(version("numpy")) >= "2.4.0"
    )


def _prepared(mesh, target, may_drop, work, *args):
    if target.interpreted:
        replay.install()
    known = trial.reached()
    with target.kernels():
        result = work(mesh, target, *args)
    for route, verdict in trial.reached().items():
        has_failed = verdict.reason not in (None, replay.LEFT_OUT, trial.limit_of(route))
        assert may_drop or route in known or not has_failed, (route, verdict)
    return result


def _named(tensors):
    tensors = tensors if isinstance(tensors, dict) else {"the result": tensors}
    return {name: x.detach().cpu().double() for name, x in tensors.items()}
