"""What a decode step launches on a GPU. It can be counted in Triton's interpreter too."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tp_attention as tpa
from tests import replay
from tests.architectures import small_pair
from tests.hf.test_hosted import assert_engine_scores
from tests.models import assert_generates, left_padded, model_pair, tokens
from tests.targets import Exhaustive, Slow, cases
from tp_attention.inference.graphs import runner

READS_THE_DEVICE = ("item", "_local_scalar_dense", "nonzero", "is_nonzero", "_unique2", "bincount")


class Launch(NamedTuple):
    name: str
    memory: set  # the addresses of the storages that it is given


class Launches(TorchDispatchMode):
    """Notes each of PyTorch's operations that is a kernel on a GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        out = function(*args, **kwargs or {})
        memory = memory_of((args, kwargs))
        is_view = not function._schema.is_mutable and memory_of(out) <= memory
        if name in READS_THE_DEVICE or not (is_view or "empty" in name):
            self.found.append(Launch(name, memory))
        return out


def memory_of(values):
    return {x.untyped_storage().data_ptr() for x in tree_leaves(values) if torch.is_tensor(x)}


@contextmanager
def captured_steps():
    """Collect, for each step that is captured, the launches of PyTorch and Triton."""
    from triton.runtime import KernelInterface

    steps = []
    capture = runner.capture
    launcher = KernelInterface.__getitem__

    def counting_capture(run, *args):
        launches = Launches()

        def counting_launcher(kernel, grid):
            def launch(*args, **kwargs):
                before = launches.found[:]
                launcher(kernel, grid)(*args, **kwargs)
                launches.found = before  # without what the interpreter itself does
                launches.found.append(Launch(kernel.fn.__name__, memory_of((args, kwargs))))

            return launch

        run()  # for the trials
        with mock.patch.object(KernelInterface, "__getitem__", counting_launcher), launches:
            run()
        steps.append(launches.found)
        return capture(run, *args)

    with mock.patch.object(runner, "capture", counting_capture):
        yield steps


def kernels_for_layer(mesh, target, rows):
    counts = []
    for layers in (1, 2):
        model, reference = model_pair(
            mesh, heads=(4, 2), head_dim=16, num_hidden_layers=layers, attention_bias=False
        )
        cache = tpa.ShardedCache(target.put(model), 44, rows)
        shared = tokens(1, 40).expand(rows, -1)  # for nine rows, an Engine's programs are wide
        ids = torch.cat([shared, tokens(rows, 1)], 1)
        with captured_steps() as steps:
            assert_generates(target, model, reference, {"input_ids": ids}, 2, cache)
            assert_engine_scores(target, model, reference, ids.tolist())
        counts.append([len(step) for step in steps])
    return [two - one for one, two in zip(*counts, strict=True)]


@cases("rows", interpreted=[1, 3, Exhaustive([9])], gpu_float32=[1, 9])
def test_a_layer_takes_at_most_nine_kernels_through_generate_and_an_engine(target, rows):
    (counts,) = target.run(1, kernels_for_layer, rows)
    assert counts == ([6, 6] if rows == 1 else [9, 9])


def experts_step(mesh, target, family, rows):
    model, reference = small_pair(mesh, family, heads=(4, 2), num_hidden_layers=2, layer_types=None)
    cache = tpa.ShardedCache(target.put(model), 9, rows)
    with captured_steps() as steps, replay.counted() as counts:
        assert_generates(target, model, reference, left_padded(5, [0] * rows), 4, cache)
    assert counts["replays"] == 3

    (launches,) = steps
    weights = {x.untyped_storage().data_ptr() for x in model.parameters() if x.ndim == 3}
    assert {each.name for each in launches if each.memory & weights} == {"routed_kernel"}
    assert not [each.name for each in launches if each.name in READS_THE_DEVICE]


@cases(
    "family rows",
    interpreted=[("qwen3_moe", 1), Slow(("mixtral", 7)), Slow(("gpt_oss", 2))],
    gpu_float32=[Exhaustive(("qwen3_moe", 60)), Exhaustive(("gpt_oss", 1))],
)
def test_a_step_with_experts_reads_nothing_back_and_copies_no_weights(target, family, rows):
    target.run(1, experts_step, family, rows)


def latent_step(mesh, target):
    model, reference = small_pair(mesh, "deepseek_v3", heads=(4, 4), num_hidden_layers=2)
    cache = tpa.ShardedCache(target.put(model), 12, 2)
    shared = tokens(1, 18)[0].tolist()
    with captured_steps() as steps, replay.counted() as counts:
        assert_generates(target, model, reference, left_padded(7), 4, cache)
        assert_engine_scores(target, model, reference, [[*shared, 5], [*shared, 6, 7]])
    assert counts["replays"] == 5
    assert len(steps) == 2
    for launches in steps:
        assert [each.name for each in launches].count("merge_kernel") == 2


@cases("ranks", interpreted=[Slow([1]), 2], gpu_float32=[Exhaustive([1]), Exhaustive([3])])
def test_latent_attention_decodes_through_the_kernel_and_the_graph(target, ranks):
    target.run(ranks, latent_step)
