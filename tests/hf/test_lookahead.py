"""`generate` and `Engine` queue a step before they read the last one's token, and end as before."""

from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import tp_attention as tpa
from tests.hf.test_step_counts import READS_THE_DEVICE
from tests.models import left_padded, model_pair, tokens
from tests.recent import sharded_pair, text_model
from tests.targets import Slow, cases
from tp_attention.hf.running import generation
from tp_attention.kernels import graph
from tp_attention.kernels.transfer import HostCopy


@contextmanager
def noted(events, owner, name, event):
    original = getattr(owner, name)

    def method(*args):
        events.append(event)
        return original(*args)

    with mock.patch.object(owner, name, method):
        yield


class ScalarReads(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in READS_THE_DEVICE:
            self.events.append(str(function))
        return function(*args, **kwargs or {})


def events_of(work):
    """Return what happens from the first replay on, once there is a graph."""
    work()
    events = []
    with (
        noted(events, graph.Graph, "replay", "step"),
        noted(events, HostCopy, "tolist", "read"),
        ScalarReads(events),
    ):
        work()
    return events[events.index("step") :]


def order(mesh, target):
    model, _ = model_pair(mesh, heads=(4, 2), head_dim=16, num_hidden_layers=1)
    cache = tpa.ShardedCache(target.put(model), 12)
    ids = target.put(tokens(1, 4))
    options = {"max_new_tokens": 4, "eos_token_id": 0, "suppress_tokens": [0]}

    def generate():
        cache.reset()
        model.generate(ids, past_key_values=cache, **options)

    found = events_of(generate)
    assert found == ["step", "step", "read", "step", "read", "read"], found
    engine = tpa.Engine(model, 32)
    found = events_of(lambda: engine.generate(ids.tolist(), 4))
    assert found == ["step", "read", "step", "read", "step", "read", "read"], found


@cases("ranks", interpreted=[1], gpu_float32=[1, 2])
def test_the_next_step_is_queued_before_a_token_is_read(target, ranks):
    target.run(ranks, order)


class Collector:
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


def outcome(model, target, folder, inputs, options):
    """Return all that a caller can see after one call."""
    torch.manual_seed(3)
    cache = tpa.ShardedCache(model, inputs["input_ids"].shape[1] + 3, len(inputs["input_ids"]))
    streamer = Collector()
    out = model.generate(
        **target.put(inputs),
        past_key_values=cache,
        streamer=streamer,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    cache.save(folder / "cache")
    saved = {name: x.tolist() for name, x in load_file(folder / "cache").items()}
    return {
        "tokens": out.sequences.tolist(),
        "scores": torch.stack(out.scores).tolist(),
        "streamed": streamer.seen,
        "cache": saved,
        "may crop": cache.store.why_no_crop(cache.get_seq_length() - 1),
        "next random number": float(torch.rand((), device=model.device)),
    }


def endings(mesh, target, family, folder, tokenizer_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    sizes = {"vocab_size": len(tokenizer)}
    if family == "qwen3_5":
        model, _ = sharded_pair(mesh, text_model(family, **sizes))
    else:
        model, _ = model_pair(mesh, family, (4, 2), head_dim=16, **sizes)
    target.put(model)
    inputs = {"input_ids": tokens(1, 11)}
    printable = {"suppress_tokens": [0, 1, *range(96, len(tokenizer))], "repetition_penalty": 9.0}
    full = printable | {"max_new_tokens": 4}  # which fills the cache
    new = outcome(model, target, folder, inputs, full)["tokens"][0][11:]
    padded = left_padded(11)
    padded_new = [row[11:] for row in outcome(model, target, folder, padded, full)["tokens"]]

    longer = printable | {"max_new_tokens": 9}
    word = tokenizer.decode(new[:2])
    for batch, options, length in [
        (inputs, longer | {"stop_strings": [word], "tokenizer": tokenizer}, 2),
        (inputs, longer | {"eos_token_id": new[3]}, 4),
        (padded, longer | {"eos_token_id": [padded_new[0][0], padded_new[1][2]]}, 3),
        (inputs, {"do_sample": True, "max_new_tokens": 3}, 3),
    ]:
        found = outcome(model, target, folder, batch, options)
        with mock.patch.object(generation, "can_look_ahead", return_value=False):
            expected = outcome(model, target, folder, batch, options)
        assert len(found["scores"]) == length
        for name in expected:
            assert found[name] == expected[name], name


@cases(
    "family",
    interpreted=["qwen2", Slow(["qwen3_5"])],
    gpu_float32=["qwen2", "qwen3_5"],
)
def test_all_ends_as_in_transformers_loop_also_with_a_window_or_a_state(
    target, family, tmp_path, offline_folder
):
    target.run(1, endings, family, tmp_path, offline_folder)
