"""Qwen's gated delta nets and Gemma 4, against transformers on one process."""

import copy
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

import tp_attention as tpa
from tests.hf.test_sweep import FLOAT32
from tests.launch.commands import command
from tests.models import assert_generates, cast, close, gradients, left_padded, tokens
from tests.ranks import run_ranks
from tests.recent import sharded_pair, text_model
from tests.targets import CPU, Exhaustive, Slow, cases, sampled
from tests.test_zero import configured, fit_engine, start
from tests.training import adam, fit

MODELS = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "gemma4", "gemma4_large"]
# The heads of Qwen3.5-27B, Qwen3-Next-80B, and Gemma 4 at 2B and 31B.
PUBLISHED = {
    "qwen3_5": {
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
    },
    "qwen3_next": {
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    "gemma4": {"num_attention_heads": 8, "num_key_value_heads": 1},
    "gemma4_large": {
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
    },
}


def checked(target):
    return target._replace(dtype=target.dtype or torch.float32)


def labelled(batch):
    return batch | {"labels": batch["input_ids"].where(batch["attention_mask"].cumsum(1) > 1, -100)}


def trained(model, batch, gradients_of):
    is_real = batch["attention_mask"].bool()
    model.zero_grad()
    out = model(**labelled(batch), use_cache=False)
    out.loss.backward()
    return {"logits": out.logits[is_real], "loss": out.loss} | gradients_of(model)


def everything(mesh, target, name, changes):
    model, reference = sharded_pair(mesh, text_model(name, **changes))
    target.put(model)
    target = checked(target)
    batch = left_padded(13)
    actual = trained(model, target.put(batch), tpa.full_gradients)
    target.check(actual, lambda dtype: trained(cast(reference, dtype), batch, gradients))

    sharded = tpa.ShardedCache(model, 18, 2)
    sharded.chunk_size = 5
    for cache in (None, sharded):
        assert_generates(target, model, reference, batch, 4, cache, do_sample=False)
    prompts = [tokens(1, 9)[0].tolist() + ending for ending in ([3], [4, 5, 6], [4, 7])]
    completions = tpa.Engine(model, 64).generate(prompts, [2, 4, 3])

    def logprobs(dtype):
        found = []
        for prompt, completion in zip(prompts, completions, strict=True):
            text = torch.tensor([prompt + completion.token_ids])
            logits = cast(reference, dtype)(text).logits[0, len(prompt) - 1 : -1].float()
            found.append(logits.log_softmax(1).gather(1, text.T[len(prompt) :])[:, 0])
        return torch.cat(found)

    target.check(torch.tensor([x for each in completions for x in each.logprobs]), logprobs)


@cases(
    "ranks name is_published",
    [(3, name, False) for name in MODELS]
    + [Slow((5, name, True)) for name in ("qwen3_5", "gemma4_large")]
    + [Exhaustive((5, name, True)) for name in ("qwen3_next", "gemma4")]
    + [Exhaustive((ranks, name, True)) for ranks in (3, 8) for name in PUBLISHED],
    interpreted=[Slow((2, "qwen3_5", False))]
    + [Exhaustive((2, name, False)) for name in ("gemma4", "gemma4_large")],
    gpu=[(1, "qwen3_5", False), (1, "gemma4", False)],
    gpu_float32=[(2, "qwen3_next", False)],
)
def test_training_generation_and_the_engine_match_transformers(target, ranks, name, is_published):
    target.run(ranks, everything, name, PUBLISHED[name] if is_published else {})


# As in Gemma 4 at 2B, layers of one kind repeat, both before and after K and V are reused.
DEEP = {
    "num_hidden_layers": 12,
    "num_kv_shared_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 4,
}


@pytest.mark.slow
def test_many_layers_reuse_the_last_k_and_v_of_their_kind():
    CPU.run(2, everything, "gemma4", DEEP)


def packed(mesh, target, name, sequence_parallel):
    model, reference = sharded_pair(mesh, text_model(name), sequence_parallel)
    target.put(model)
    for documents in ([[21]], [[9, 1, 2, 9], [4, 17]], [[2, 1]]):
        ids = tokens(len(documents), sum(documents[0]))
        positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in documents])

        def alone(dtype, ids=ids, documents=documents):
            whole = cast(reference, dtype)
            rows = [
                torch.cat(
                    [whole(part[None], use_cache=False).logits[0] for part in row.split(sizes)]
                )
                for row, sizes in zip(ids, documents, strict=True)
            ]
            torch.stack(rows).float().sin().mean().backward()
            return {"logits": torch.stack(rows)} | gradients(whole)

        model.zero_grad()
        logits = model.train()(target.put(ids), position_ids=target.put(positions)).logits
        logits.float().sin().mean().backward()
        checked(target).check({"logits": logits} | tpa.full_gradients(model), alone)


@cases(
    "tp cp name sequence_parallel",
    [
        (2, 1, "qwen3_5", True),
        (1, 3, "qwen3_5", False),
        (2, 2, "gemma4", True),
        Slow((2, 2, "qwen3_next", True)),
        Slow((1, 4, "qwen3_5_moe", False)),
    ],
    gpu=[(1, 2, "qwen3_5", False)],
)
def test_packed_documents_equal_each_alone_in_any_layout(target, tp, cp, name, sequence_parallel):
    target.run(tp * cp, packed, name, sequence_parallel, cp=cp)


@torch.no_grad()
def stored_state(mesh, path):
    model, reference = sharded_pair(mesh, text_model("qwen3_5"))
    ids = tokens(2, 20)
    cache = tpa.ShardedCache(model, 24, 2)
    if path.exists():
        cache.load(path)
    else:
        model(ids[:, :12], past_key_values=cache)
        cache.save(path)
    with pytest.raises(ValueError, match="cannot crop to 5 tokens: a recurrent state"):
        cache.crop(5)

    # A pass that fails in its last layer, alone or after some chunks, has not happened.
    cache.chunk_size = 3
    last = model.model.layers[-1].mlp
    for calls_before, stop in ((0, 13), (0, 14), (2, 20)):
        outcomes = [mock.DEFAULT] * calls_before + [KeyboardInterrupt]
        failing = mock.patch.object(last, "forward", wraps=last.forward, side_effect=outcomes)
        with failing, pytest.raises(KeyboardInterrupt):
            model(ids[:, 12:stop], past_key_values=cache, logits_to_keep=1)
        assert cache.get_seq_length() == 12
    twin = copy.deepcopy(cache)
    for each in (cache, twin):
        close(model(ids[:, 12:], past_key_values=each).logits, reference(ids).logits[:, 12:], 1e-4)


def test_the_state_is_kept_whole_or_undone_and_loads_in_another_layout(tmp_path):
    run_ranks(3, stored_state, tmp_path / "cache")
    run_ranks(4, stored_state, tmp_path / "cache", cp=2)


def conversation(mesh):
    model, reference = sharded_pair(mesh, text_model("qwen3_5"))
    cache = tpa.ShardedCache(model, 40, 3)
    computed = []
    cache.on_prefill = computed.append

    def answer(ids, **options):
        out = model.generate(ids, past_key_values=cache, max_new_tokens=3, **options)
        assert torch.equal(out, reference.generate(ids, max_new_tokens=3, **options))
        return out

    first = answer(tokens(1, 10))
    answer(torch.cat([first, tokens(1, 4)], 1))  # it goes on from the state
    answer(first[:, :8])  # which cannot go back
    assert computed == [10, 5, 8]
    answer(tokens(1, 10), num_beams=3)
    with pytest.raises(
        ValueError, match=r"assisted decoding .* recurrent|not supported with stateful"
    ):
        answer(tokens(1, 10), prompt_lookup_num_tokens=2)
    with pytest.raises(ValueError, match="cannot follow a 4-D attention_mask"):
        model(tokens(1, 4), attention_mask=torch.zeros(1, 1, 4, 4))


def test_generate_goes_on_from_the_state_or_computes_it_again():
    run_ranks(2, conversation)


def questions(mesh):
    model, reference = sharded_pair(mesh, text_model("qwen3_5"))
    document = tokens(1, 50)[0].tolist()
    prompts = [[*document, number + 1, 7, 8] for number in range(16)]
    expected = reference.generate(torch.tensor(prompts), max_new_tokens=3)[:, -3:].tolist()
    engine = tpa.Engine(model, 80)  # which has room for only some of them at a time
    engine.chunk_size = 16
    assert [each.token_ids for each in engine.generate(prompts[:12], 3)] == expected[:12]
    assert [each.token_ids for each in engine.generate(prompts[12:], 3)] == expected[12:]
    assert engine.prefilled_tokens == 50 + 16 * 3

    # No state was kept in the middle of the document.
    shorter = torch.tensor([document[:30]])
    (completion,) = engine.generate(shorter.tolist(), 3)
    assert completion.token_ids == reference.generate(shorter, max_new_tokens=3)[0, -3:].tolist()


def test_an_engine_reads_a_document_once_for_sixteen_questions():
    run_ranks(2, questions)


def cache_bytes(mesh, name):
    return tpa.ShardedCache(tpa.parallelize(text_model(name), mesh), 20).nbytes


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        # One layer of K and V, and three of a convolution's last inputs and a memory.
        ("qwen3_5", 2 * 2 * 16 * 20 + 3 * (3 * (2 * 5 * 8 + 10 * 6) + 10 * 8 * 6)),
        # Of four layers, the last two store nothing.
        ("gemma4", 2 * 2 * (16 * 5 + 24 * 20)),
    ],
)
def test_the_ranks_together_hold_one_cache_and_plan_counts_it(name, whole, tmp_path):
    sizes = run_ranks(2, cache_bytes, name)
    assert sum(sizes) == 4 * whole
    text_model(name).save_pretrained(tmp_path)
    plan = command("plan", "--model", tmp_path, "--tp", 2, "--context", 20, "--json").json
    assert [rank["cache_bytes"] for rank in plan["ranks"]] == sizes


def half_of_a_run(mesh, name, steps, folder):
    model = tpa.data_parallel(tpa.from_pretrained(folder / "start", mesh), mesh, shard=True)
    optimizer = adam(model)
    if steps.start:
        tpa.load_checkpoint(folder / "checkpoint", model, optimizer)
    history = fit(model, optimizer, steps, mesh)
    tpa.save_checkpoint(folder / "checkpoint", model, optimizer)
    model.save_pretrained(folder / "end")
    return history


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(MODELS))
def test_a_run_under_fsdp_goes_on_in_another_layout_and_saves_for_transformers(name, tmp_path):
    reference = text_model(name)
    reference.save_pretrained(tmp_path / "start")
    first = run_ranks(4, half_of_a_run, name, range(1), tmp_path, tp=2)[0]
    second = run_ranks(3, half_of_a_run, name, range(1, 2), tmp_path)[0]
    close(torch.cat([first, second]), fit(reference, adam(reference), range(2)), 1e-4)
    saved = type(reference).from_pretrained(tmp_path / "end")
    close(dict(saved.state_dict()), dict(reference.state_dict()), 1e-4)


def under_zero(mesh, name):
    engine = start(mesh, tpa.parallelize(text_model(name), mesh), configured(3))
    return fit_engine(engine, range(2), mesh)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_zero_3_matches_one_process(name):
    reference = text_model(name)
    expected = fit(reference, adam(reference), range(2))
    close(run_ranks(4, under_zero, name, tp=2)[0], expected, 1e-4)


def adapted_and_hooked(mesh, folder):
    import peft

    model, reference = sharded_pair(mesh, text_model("qwen3_5"))
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    model = tpa.get_peft_model(model, config)
    model.save_pretrained(folder)
    reference = peft.PeftModel.from_pretrained(reference, folder, is_trainable=True)
    for each in (model, reference):
        projection = each.base_model.model.model.layers[0].linear_attn.in_proj_qkv
        projection.register_forward_hook(lambda _, args, out: out * out.std())
    batch = left_padded(9, (0, 0))
    FLOAT32.check(
        trained(model, batch, tpa.full_gradients), lambda _: trained(reference, batch, gradients)
    )


@pytest.mark.skipif(not find_spec("peft"), reason="needs PEFT")
def test_a_fused_projection_takes_an_adapter_and_a_hook(tmp_path):
    run_ranks(3, adapted_and_hooked, tmp_path)


def test_more_ranks_than_key_heads_are_refused():
    with pytest.raises(ValueError, match="6 ranks exceed the 5 key heads"):
        tpa.parallelize(text_model("qwen3_5"), tpa.Mesh(6))
