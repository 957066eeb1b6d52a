"""A CUDA graph's stand-in on the CPU: recorded operations run again on the same memory."""

import threading
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tp_attention.attention.core.trials import SpansRoute
from tp_attention.kernels import chip, cpu, graph, trial
from tp_attention.kernels.verdicts import Verdict
from tp_attention.parallel.communication.group import Group
from tp_attention.positions.rotation import RotaryRoute

LEFT_OUT = "this test leaves it out"
_JUDGE = trial._judge


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if any(isinstance(leaf, bool | int | float) for leaf in tree_leaves(out)):
            raise graph.CaptureError(f"{function} reads from the device")
        self.calls.append((function, args, kwargs or {}, out))
        return out

    def as_one_call(self, owner, name):
        original = getattr(owner, name)

        def recorded(*args, **kwargs):
            with _disable_current_modes():
                original(*args, **kwargs)
            self.calls.append((original, args, kwargs, None))

        return mock.patch.object(owner, name, recorded)


class Recording:
    def __init__(self, work, sibling=None):
        from triton.runtime.interpreter import InterpretedFunction

        self.expected = work()
        self.tape = _Tape()
        with (
            self.tape.as_one_call(InterpretedFunction, "run"),
            self.tape.as_one_call(Group, "_call"),
            self.tape,
        ):
            self.out = work()

    def replay(self):
        with torch.inference_mode():
            for function, args, kwargs, out in self.tape.calls:
                again = function(*args, **kwargs)
                for old, new in zip(tree_leaves(out), tree_leaves(again), strict=False):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
        return self.out.clone()

    def take_expected(self):
        return self.expected

    def is_done(self):
        return True

    def reset(self):
        self.tape = None


def install(also=(), tried=False, capability=(8, 9)):
    """Take a GPU's routes from now on, in a process that has TRITON_INTERPRET set.

    The interpreter is slow. So unless the routes are to be `tried`, they pass without a trial, and
    the kernels for many tokens run only if they are named in `also`.
    """

    def without_trial(route, *_):
        is_left_out = isinstance(route, (RotaryRoute, SpansRoute)) and type(route) not in also
        return Verdict(LEFT_OUT if is_left_out else None)

    chip.CPU = chip.Chip("cpu", capability)
    cpu._is_plain_inference = lambda _: False
    graph.Graph = Recording
    graph.is_available = lambda _: True
    trial._judge = _JUDGE if tried else without_trial


@contextmanager
def counted():
    """Count captures and replays. Trials, which have threads of their own, do not count."""
    counts = Counter(captures=0, replays=0)
    caller = threading.current_thread()

    def counting(name, kind):
        original = getattr(graph.Graph, name)

        def method(*args):
            result = original(*args)
            if threading.current_thread() is caller:
                counts[kind] += 1
            return result

        return mock.patch.object(graph.Graph, name, method)

    with counting("__init__", "captures"), counting("replay", "replays"):
        yield counts
