"""Context parallelism against transformers on one process."""

import copy
import weakref
from functools import partial

import pytest
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import tp_attention as tpa
from tests.architectures import small_pair
from tests.models import (
    assert_generates,
    cast,
    close,
    gradients,
    left_padded,
    model_pair,
    tiny_config,
    tokens,
)
from tests.ranks import run_ranks, traced
from tests.targets import Exhaustive, Slow, cases
from tp_attention.attention import context
from tp_attention.attention.core import attend as core
from tp_attention.hf.compat import enable_recomputation
from tp_attention.parallel.communication import context as cuts
from tp_attention.parallel.communication.group import Group
from tp_attention.parallel.layers import recompute


def batches():
    yield from ({"input_ids": tokens(2, length)} for length in (2, 24, 19))
    yield left_padded(13, (0, 9))
    right = torch.arange(11) < torch.tensor([[11], [3]])
    yield {"input_ids": tokens(2, 11), "attention_mask": right.long()}
    sizes = [(1, 9, 2, 9), (14, 7)]
    positions = torch.stack([torch.cat([torch.arange(size) for size in row]) for row in sizes])
    yield {"input_ids": tokens(2, 21), "position_ids": positions}


def loss_and_gradients(model, batch, whole=gradients):
    model.zero_grad()
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    labels = batch["input_ids"].where(real & real.roll(1, 1), -100)
    loss = model.train()(**batch, labels=labels, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach()} | whole(model)


def like_one_device(mesh, target, families, heads, split):
    core.BLOCK, context.GATHERED = 4, 600 if split else context.GATHERED
    for family in families.split("+"):
        model, reference = model_pair(mesh, family, heads, sequence_parallel=split)
        if split:
            enable_recomputation(model)
            recompute.PIECE["cpu"] = 1
        for batch in batches():
            found = loss_and_gradients(target.put(model), target.put(batch), tpa.full_gradients)
            target.check(found, lambda dtype: loss_and_gradients(cast(reference, dtype), batch))  # noqa: B023


@cases(
    "tp cp families heads split",
    [
        (1, 3, "llama+gemma2", (6, 2), False),
        (2, 2, "qwen3", (3, 1), True),
        Slow((1, 5, "mistral+phi3+olmo2+granite", (6, 3), True)),
        Slow((3, 2, "gemma3_text+qwen2+olmo2", (10, 2), False)),
    ],
    interpreted=[Slow((1, 2, "gemma2", (2, 1), False))],
    gpu=[(1, 2, "llama+gemma2", (6, 2), False)],
    gpu_bfloat16=[(2, 2, "qwen3", (3, 1), True)],
)
def test_loss_and_gradients_of_an_unwrapped_model_match_for_any_length_padding_and_packing(
    target, tp, cp, families, heads, split
):
    target.run(tp * cp, like_one_device, families, heads, split, cp=cp)


def hosted(mesh, family):
    recompute.PIECE["cpu"], context.GATHERED = 1, 600
    routed = {"output_router_logits": True} if family in ("gpt_oss", "qwen3_moe") else {}
    model, reference = small_pair(mesh, family, mesh.tp_size > 1, **routed)
    enable_recomputation(model)
    batch = left_padded(13, (0, 6))
    close(
        loss_and_gradients(model, batch, tpa.full_gradients),
        loss_and_gradients(reference, batch),
        1e-4,
    )
    reference.config.output_router_logits = False  # its `generate` fails otherwise
    text = model.eval().generate(
        **batch, max_new_tokens=3, past_key_values=tpa.ShardedCache(model, 16, 2)
    )
    assert torch.equal(text, reference.eval().generate(**batch, max_new_tokens=3))


@pytest.mark.parametrize(
    ("tp", "family"),
    [(1, "gpt_oss")]
    + [
        pytest.param(2, each, marks=pytest.mark.slow)
        for each in ("qwen3_moe", "deepseek_v3", "ministral3", "olmo3")
    ],
)
def test_experts_sinks_and_latent_attention_pass_the_probe_and_match(tp, family):
    run_ranks(2 * tp, hosted, family, cp=2)


def compiled(mesh):
    model, reference = model_pair(mesh)
    model.compile(backend="aot_eager")
    batch = {"input_ids": tokens(2, 13)}
    for _ in range(2):
        close(
            loss_and_gradients(model, batch, tpa.full_gradients),
            loss_and_gradients(reference, batch),
        )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_compiled_model_matches():
    run_ranks(2, compiled, cp=2)


def other_calls(mesh):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, reference = model_pair(mesh, max_position_embeddings=8, rope_parameters=rope)
    for length in (1, 13):
        ids, options = tokens(2, length), {"use_cache": False, "output_hidden_states": True}
        found, expected = model(ids, **options), reference(ids, **options)
        close(torch.stack(found.hidden_states), torch.stack(expected.hidden_states))
        close(model(ids, use_cache=False, return_dict=False)[0], expected.logits)
    own = expected.logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
    close(logprobs := tpa.token_logprobs(model, ids), own)
    (logprobs.sin().sum() + found.logits.mean()).backward()
    (own.sin().sum() + expected.logits.mean()).backward()
    close(tpa.full_gradients(model), gradients(reference))
    assert model(ids).past_key_values.get_seq_length() == 13

    inputs = {"inputs_embeds": torch.randn(2, 13, 36), "attention_mask": torch.randn(2, 6, 13, 13)}
    results = []
    for each in (model, reference):
        leaves = {name: x.clone().requires_grad_() for name, x in inputs.items()}
        each.train()(**leaves, labels=ids).loss.backward()
        results.append({name: x.grad for name, x in leaves.items()})
    close(*results)

    model, reference = model_pair(mesh, kind=transformers.AutoModelForSequenceClassification)
    for each in (model, reference):
        each.train()(ids, labels=torch.tensor([0, 1])).loss.backward()
    close(tpa.full_gradients(model), gradients(reference))


def test_logits_hidden_states_logprobs_embeddings_masks_and_other_heads_are_whole():
    run_ranks(3, other_calls, cp=3)


def own_module(mesh):
    whole = tpa.GroupedQueryAttention(tiny_config()).double()
    attention, x = (
        tpa.parallelize(copy.deepcopy(whole), mesh),
        torch.randn(2, 11, 36, dtype=torch.float64),
    )
    results = []
    for each in (attention, whole):
        with traced() as calls:
            out = each(leaf := x.clone().requires_grad_(), torch.arange(11) % 7)
        out.sin().sum().backward()
        results.append({"out": out, "x": leaf.grad} | tpa.full_gradients(each))
        assert any(ranks == mesh.cp.ranks for _, ranks, _ in calls) == (each is attention)
    close(*results)
    with pytest.raises(ValueError, match="sequence_parallel does not go with cp"):
        tpa.parallelize(whole, mesh, True)(x[:, :6], torch.arange(11))
    with pytest.raises(ValueError, match="MultiHeadAttention has no context parallelism"):
        tpa.MultiHeadAttention(24, 6, mesh=mesh)


def test_a_module_in_a_model_of_ones_own_cuts_its_input_or_refuses():
    run_ranks(4, own_module, cp=2)


def refusals(mesh):
    model, ids = model_pair(mesh)[0].train(), tokens(1, 8)
    with pytest.raises(ValueError, match="disagree on input_ids"):
        model(ids + mesh.cp_rank, labels=ids)
    bad = ids.index_fill(1, torch.tensor([7]), 101)
    for name, inputs in (("input_ids", (bad, ids)), ("labels", (ids, bad))):
        with pytest.raises(ValueError, match=f"{name} has 101"):
            model(inputs[0], labels=inputs[1])
    with pytest.raises(ValueError, match="would not average gradients over the CP ranks"):
        DistributedDataParallel(model, process_group=mesh.dp.process_group(mesh.device))
    with pytest.raises(ValueError, match="tp=1 × cp=3 does not divide the 2 ranks"):
        tpa.init(cp=3)
    with pytest.raises(ValueError, match="cp must be a whole number"):
        tpa.init(cp=0)


def test_bad_input_and_a_wrapper_that_leaves_out_the_cp_ranks_are_refused_on_all_ranks():
    run_ranks(2, refusals, cp=2)


def traffic(mesh):
    model, ids, gathered = model_pair(mesh, "gemma2", (6, 2))[0].train(), tokens(1, 40), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            if torch.is_tensor(out) and out.ndim == 4 and out.shape[2] == 40:
                gathered.append(weakref.ref(out.untyped_storage()))
            return out

    wrapped = tpa.data_parallel(model, mesh)
    with traced() as calls, Watch():
        loss = wrapped(ids, labels=ids).loss
        kept = sum(each() is not None for each in gathered)
        loss.backward()
    assert gathered and not kept and all(each() is None for each in gathered)
    return [(name, size) for name, ranks, size in calls if ranks == mesh.cp.ranks]


def test_only_k_and_v_of_a_ranks_heads_travel_and_no_other_ranks_stay():
    own = 2 * 20 * 8 * 4  # K and V of 20 tokens, for one head of 8 in float32
    backward = [("all_gather", own), ("reduce_scatter", 2 * own)]
    assert (
        run_ranks(4, traffic, cp=2)[0]
        == [("all_gather", own)] * 2 + [("all_reduce", 4)] + backward * 2
    )


@pytest.mark.parametrize("cp", [2, 3, 7, 8])
def test_every_rank_has_as_many_causal_pairs_as_the_others(cp):
    seen = torch.arange(1, 4100)[None]
    pairs = torch.stack(
        [
            cuts.ContextSplit(4099, Group(tuple(range(cp)), rank)).take(seen, 0).sum()
            for rank in range(cp)
        ]
    )
    assert pairs.sum() == seen.sum() and pairs.max() <= 1.02 * pairs.double().mean()


def dropping(mesh):
    model, ids, seen = model_pair(mesh, attention_dropout=0.5)[0].train(), tokens(1, 12), []
    model.model.layers[0].register_forward_pre_hook(lambda *_: seen.append(torch.rand(())))
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, {"input_ids": ids}, tpa.full_gradients))
        enable_recomputation(model)
    close(*results)
    return float(seen[0]), float(results[0]["loss"]), float(torch.rand(()))


def test_ranks_drop_differently_and_stay_in_step_also_when_layers_are_computed_again():
    first, second = run_ranks(2, dropping, cp=2)
    assert first[0] != second[0] and first[1:] == second[1:]


def inference(mesh, target, family, heads, path):
    model, reference = model_pair(mesh, family, heads)
    cache, batch = tpa.ShardedCache(target.put(model), 24, 2), left_padded(13)
    cache.chunk_size = 4
    text = assert_generates(target, model, reference, batch, 4, cache)
    cache.save(path)
    for other in (tpa.ShardedCache(model, 24, 2), None):
        if other is not None:
            other.load(path)
        mask = torch.cat([batch["attention_mask"], torch.ones(2, 4, dtype=torch.long)], 1)
        assert_generates(
            target, model, reference, {"input_ids": text, "attention_mask": mask}, 2, other
        )
    engine, prompts = tpa.Engine(model, 96), [text[0, :9].tolist(), text[0, :13].tolist(), [5]]
    for prompt, completion in zip(
        prompts, engine.generate(prompts, 3, temperature=1.0), strict=True
    ):
        ids = torch.tensor([prompt + completion.token_ids])

        def logprobs(dtype, ids=ids):
            return (
                cast(reference, dtype)(ids)
                .logits[0, -4:-1]
                .float()
                .log_softmax(1)[range(3), ids[0, -3:]]
            )

        target.check(torch.tensor(completion.logprobs), logprobs)
    return sum(
        layer.states.numel() for layer in cache.store.layers if not layer.window
    ), engine.nbytes


@cases(
    "tp cp family heads",
    [(1, 3, "qwen2", (6, 2)), (2, 2, "llama", (3, 1))],
    interpreted=[Slow((1, 2, "gemma2", (2, 1)))],
    gpu_float32=[Exhaustive((1, 2, "qwen2", (6, 2)))],
)
def test_a_cache_and_an_engine_store_each_token_once_over_all_ranks(
    target, tp, cp, family, heads, tmp_path
):
    found = target.run(tp * cp, partial(inference, path=tmp_path / "cache"), family, heads, cp=cp)
    token = 2 * heads[1] * 8
    assert sum(cache for cache, _ in found) == (2 if family == "llama" else 1) * 2 * 24 * token
    assert sum(engine for _, engine in found) == 2 * 96 * token * 4
    alone = tpa.ShardedCache(model_pair(tpa.Mesh(), family, heads)[0], 24, 2)
    alone.load(tmp_path / "cache")
    assert alone.get_seq_length() == 16
