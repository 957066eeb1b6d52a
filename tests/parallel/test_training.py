import weakref
from functools import cache, partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tp_attention as tpa
from tests.models import close, gradients, model_pair, tiny_model, tokens
from tests.ranks import run_ranks, traced
from tests.targets import Slow, cases
from tests.training import CLIP, OwnModel, adam, assert_trained_alike, fit
from tp_attention.hf.compat import enable_recomputation


def build(kind):
    return OwnModel() if kind == "own" else tiny_model(kind, (6, 1), tie_word_embeddings=True)


@cache
def one_process(kind, steps, dtype):
    model = build(kind)
    return fit(model, adam(model), range(steps), dtype=dtype), dict(model.state_dict())


def sharded(mesh, target, kind, fsdp, split, steps):
    model = tpa.parallelize(build(kind), mesh, split)
    if split:
        enable_recomputation(model)
    if not fsdp:  # FSDP2 moves the model itself.
        model = model.to(mesh.device)
    model = tpa.data_parallel(model, mesh, shard=fsdp)
    optimizer = adam(model, fused=target.dtype is not None)
    return fit(model, optimizer, range(steps), mesh, dtype=target.dtype), tpa.full_state_dict(model)


LAYOUTS = [(2, 1, False), (3, 1, False), (4, 1, False), (2, 2, False), (2, 2, True)]
MODELS = [("qwen3", False), ("qwen3", True), ("own", False)]
# These train for long enough to show a drift. The other combinations only need a few steps.
LONG_RUNS = [
    (3, 1, False, "qwen3", True),
    (2, 2, False, "own", False),
    (2, 2, True, "qwen3", False),
]
COMBINATIONS = [(*layout, *model) for layout in LAYOUTS for model in MODELS]


@cases(
    "tp dp fsdp kind split steps",
    [(*case, 20) if case in LONG_RUNS else Slow((*case, 4)) for case in COMBINATIONS],
    gpu=[
        (1, 1, False, "qwen3", False, 3),
        (1, 1, False, "own", False, 3),
        (1, 2, True, "qwen3", False, 2),
    ],
    gpu_float32=[(3, 1, False, "qwen3", True, 2), (1, 2, False, "own", False, 2)],
    gpu_bfloat16=[(2, 1, False, "qwen3", True, 2)],
)
def test_clipped_steps_match_one_process(target, tp, dp, fsdp, kind, split, steps):
    assert one_process(kind, steps, None)[0][:, 1].min() > CLIP
    initial = build(kind).state_dict()
    for found in target.run(tp * dp, sharded, kind, fsdp, split, steps, tp=tp):
        assert_trained_alike(target, found, partial(one_process, kind, steps), initial)


def casts_kept(mesh):
    model = tpa.data_parallel(model_pair(mesh)[0].train(), mesh, shard=True)
    shapes = {tuple(p.shape) for p in model.parameters() if p.ndim == 2}
    casts = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            if function is torch.ops.aten._to_copy.default and tuple(out.shape) in shapes:
                casts.append(weakref.ref(out.untyped_storage()))
            return out

    with torch.autocast("cpu", torch.bfloat16), Watch():
        loss = model(tokens(1, 7), labels=tokens(1, 7)).loss
        alive = sum(cast() is not None for cast in casts)
    loss.backward()
    return len(casts), alive


def test_fsdp2_under_autocast_keeps_no_bfloat16_copy_of_a_weight_for_backward():
    assert run_ranks(4, casts_kept, tp=2)[0] == (15, 0)


def with_dropout(mesh):
    model = model_pair(mesh, "phi3", (6, 1), attention_dropout=0.3, resid_pdrop=0.3)[0]
    torch.manual_seed(mesh.rank)
    fit(model, adam(model), range(20), mesh)
    return {
        name: p.detach()
        for name, p in model.named_parameters()
        if "norm" in name or "k_proj" in name
    }


def test_copies_of_a_weight_stay_bit_equal_under_dropout():
    first, *others = run_ranks(3, with_dropout)
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


def residual_dropout(mesh):
    model = model_pair(mesh, "phi3", resid_pdrop=0.5, sequence_parallel=True)[0].train()
    masks = []
    results = []
    model.model.layers[0].resid_attn_dropout.register_forward_hook(
        lambda _, args, out: masks.append(out == 0)
    )
    for _ in range(2):
        torch.manual_seed(3)
        model.zero_grad()
        model(tokens(1, 8), labels=tokens(1, 8)).loss.backward()
        results.append(tpa.full_gradients(model))
        enable_recomputation(model)
    close(*results)
    return masks[0]


def test_under_sequence_parallelism_each_part_drops_its_own_and_recomputation_repeats_it():
    assert not torch.equal(*run_ranks(2, residual_dropout))


def as_vector(by_name):
    return torch.cat([by_name[name].flatten() for name in sorted(by_name)])


def autocast(mesh, split):
    model, reference = model_pair(mesh, "olmo2", (8, 2), sequence_parallel=split)
    with torch.autocast("cpu", torch.bfloat16):
        ours = model.train()(tokens(2, 9), labels=tokens(2, 9)).loss
    theirs = reference(tokens(2, 9), labels=tokens(2, 9)).loss
    (ours + theirs).backward()
    found = as_vector(tpa.full_gradients(model))
    expected = as_vector(gradients(reference))
    assert ours.dtype == found.dtype == torch.float32
    assert abs(ours / theirs - 1) < 0.01
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.1


@pytest.mark.parametrize("split", [False, True])
def test_bf16_autocast_keeps_float32_gradients_near_the_exact_ones(split):
    run_ranks(4, autocast, split)


def steady(mesh):
    model = model_pair(mesh, heads=(4, 2))[0].train()
    ids = tokens(1, 8)
    for _ in range(2):
        with traced() as calls:
            model(ids, labels=ids).loss.backward()
    return [(name, size) for name, _, size in calls]


def test_a_steady_training_step_makes_the_fewest_collectives():
    hidden = [("all_reduce", 8 * 32 * 4)]
    head = [("all_gather", 2 * 7 * 4), ("all_reduce", 7 * 32 * 4)]  # the last token has no label
    assert run_ranks(2, steady)[0] == [*hidden * 5, *head, *hidden * 4]


def recomputed(mesh):
    model = model_pair(mesh)[0].train()
    ids = tokens(1, 9)
    calls = []
    enable_recomputation(model)
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    tpa.data_parallel(model, mesh, shard=True)(ids, labels=ids).loss.backward()
    return len(calls)


def test_checkpointing_stays_on_when_fsdp2_changes_a_layers_class():
    assert run_ranks(2, recomputed, tp=1) == [2, 2]
