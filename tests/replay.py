"""What a CUDA graph does, on the CPU: the recorded operations run again on the same memory, and no Python between."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tp_attention.cache import store
from tp_attention.kernels import cpu, graph
from tp_attention.parallel.group import Group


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

        work()
        self.tape = _Tape()
        with self.tape.as_one_call(InterpretedFunction, "run"), self.tape.as_one_call(Group, "_call"), self.tape:
            self.out = work()

    def replay(self):
        with torch.inference_mode():
            for function, args, kwargs, out in self.tape.calls:
                for old, new in zip(tree_leaves(out), tree_leaves(function(*args, **kwargs)), strict=False):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
        return self.out.clone()

    def is_done(self):
        return True

    def reset(self):
        self.tape = None


def install():
    """Take a GPU's route from now on, in a process that has TRITON_INTERPRET set."""
    store.why_no_triton, cpu._is_plain_inference = lambda *_: None, lambda _: False
    graph.Graph, graph.is_available = Recording, lambda _: True


@contextmanager
def counted():
    """How many graphs were captured, and how many steps replayed."""
    counts = Counter(captures=0, replays=0)

    def counting(name, kind):
        original = getattr(graph.Graph, name)

        def method(*args):
            result = original(*args)
            counts[kind] += 1
            return result

        return mock.patch.object(graph.Graph, name, method)

    with counting("__init__", "captures"), counting("replay", "replays"):
        yield counts
