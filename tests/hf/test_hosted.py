"""Architectures that run their own code on a rank's share."""

import copy
from functools import cache, partial
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import tp_attention as tpa
from tests.architectures import small_config, small_model, small_pair
from tests.models import assert_generates, cast, close, gradients, left_padded, tokens
from tests.ranks import run_ranks, traced
from tests.targets import CPU, cases, slow_unless
from tests.test_zero import configured, fit_engine, start
from tests.training import adam, fit
from tp_attention.hf.compat import enable_recomputation
from tp_attention.hf.modules.hosted.experts import split_width
from tp_attention.hf.weights.loading import from_config

EXPERTS = ["mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "gpt_oss", "deepseek_v3"]
DENSE = ["smollm3", "ministral3", "olmo3", "glm4", "cohere2", "exaone4"]
CHANGES = {"cohere": {"use_qk_norm": True}, "mixtral": {"sliding_window": 6}}
slow = partial(pytest.param, marks=pytest.mark.slow)
needs_peft = pytest.mark.skipif(not find_spec("peft"), reason="needs PEFT")


def assert_engine_scores(target, model, reference, prompts, max_tokens=128):
    completions = tpa.Engine(model, max_tokens).generate(prompts, 3)

    def alone(dtype):
        found = []
        for prompt, completion in zip(prompts, completions, strict=True):
            logits = cast(reference, dtype)(
                torch.tensor([prompt + completion.token_ids[:-1]])
            ).logits[0, -3:]
            found.append(logits.float().log_softmax(1)[range(3), completion.token_ids])
        return torch.stack(found)

    target.check(torch.tensor([completion.logprobs for completion in completions]), alone)


def against_own_code(mesh, target, family, split):
    # In 16 bits a router would tip otherwise than the reference's, so it picks every expert.
    everyone = (
        {"num_experts_per_tok": 6, "topk_group": 2}
        if target.is_narrow and family in EXPERTS
        else {}
    )
    model, reference = small_pair(mesh, family, split, **CHANGES.get(family, {}), **everyone)
    batch, routing = (
        left_padded(20, (0, 3)),
        {"output_router_logits": True} if family in EXPERTS else {},
    )
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"].cumsum(1) > 1, -100)

    def trained(model, gradients_of, target=CPU):
        out = model.train()(**target.put(batch), **routing)
        out.loss.backward()
        balance = {"balance": out.aux_loss} if torch.is_tensor(out.get("aux_loss")) else {}
        return {"loss": out.loss} | balance | gradients_of(model)

    target.check(
        trained(target.put(model), tpa.full_gradients, target),
        lambda d: trained(cast(reference, d), gradients),
    )
    sharded = tpa.ShardedCache(model.eval(), 24, 2)
    sharded.chunk_size = 8
    for each in (None, sharded):
        assert_generates(target, model, reference, left_padded(19), 4, each)
    assert not target.replays or sharded.runner.obstacle is None
    shared = tokens(1, 18)[0].tolist()
    assert_engine_scores(target, model, reference, [[*shared, 5], [*shared, 6, 7], shared[:4]])


@cases(
    "ranks family split",
    slow_unless(
        [
            (3, "qwen2_moe", True),
            (3, "gpt_oss", False),
            (2, "deepseek_v3", True),
            (3, "olmo3", False),
        ],
        [
            (ranks, family, split)
            for ranks, split in [(3, True), (3, False), (2, True)]
            for family in EXPERTS
        ]
        + [(3, family, split) for family in [*DENSE, "cohere"] for split in (False, True)],
    ),
    gpu=[(1, family, False) for family in ("qwen3_moe", "gpt_oss", "deepseek_v3", "ministral3")],
    gpu_bfloat16=[(3, "gpt_oss", True), (2, "deepseek_v3", False)],
)
@pytest.mark.filterwarnings("ignore:decoding without a CUDA graph")
def test_training_generation_and_the_engine_match_the_models_own_code(target, ranks, family, split):
    target.run(ranks, against_own_code, family, split)


def by_length(mesh, kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4} if kind == "longrope" else {}
    rope |= {"original_max_position_embeddings": 12} if kind == "longrope" else {}
    model, reference = small_pair(mesh, "smollm3", rope_parameters=rope, max_position_embeddings=12)
    ids, sharded = tokens(1, 20), tpa.ShardedCache(model, 24)
    sharded.chunk_size = 8
    expected = copy.deepcopy(reference).generate(ids, max_new_tokens=4)
    assert torch.equal(model.generate(ids, max_new_tokens=4, past_key_values=sharded), expected)
    prompts = [ids[0, :length].tolist() for length in (20, 5, 15)]
    for prompt, completion in zip(prompts, tpa.Engine(model, 99).generate(prompts, 1), strict=True):
        logits = copy.deepcopy(reference)(torch.tensor([prompt])).logits[0, -1]
        close(torch.tensor(completion.logprobs[0]), logits.log_softmax(0).max())


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_models_own_rope_gets_each_prompts_whole_length(kind):
    by_length(tpa.Mesh(), kind)


def registered(mesh, family):
    model, state = small_model(small_config(family)), torch.get_rng_state()
    before = copy.deepcopy(model.state_dict())
    tpa.register_family(family, tpa.Family(qk_norm="head" if family == "exaone4" else None))
    with pytest.raises(
        ValueError, match=rf"'{family}' is not supported as registered: the output of layer \d"
    ):
        tpa.parallelize(model, mesh)
    close(dict(model.state_dict()), dict(before))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "family", ["smollm3", "ministral3", "cohere", "cohere2", "exaone4", "ernie4_5", "helium"]
)
def test_a_family_that_is_registered_wrongly_is_refused_by_layer_and_nothing_changes(family):
    run_ranks(2 if family == "ministral3" else 1, registered, family)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("mamba", "state-space"),
        ("olmo_hybrid", "linear-attention"),
        ("resnet", "layers of the types .*bottleneck"),
    ],
)
def test_other_layers_are_refused_by_name_from_the_config_alone(family, message, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"'{family}' is not supported.*{message}"):
        tpa.from_pretrained(tmp_path, tpa.Mesh())


def test_an_experts_width_is_split_in_multiples_of_eight_where_it_can_be():
    sizes = [
        [len(part) for part in split_width(*case)]
        for case in [(40, 3), (2880, 7), (43, 2), (16, 3)]
    ]
    assert sizes == [[16, 16, 8], [416] * 3 + [408] * 4, [24, 19], [6, 5, 5]]


def one_block(mesh):
    model, reference = small_pair(mesh, "qwen2_moe", moe_intermediate_size=21)
    block, x = model.model.layers[0].mlp, torch.randn(1, 5, 80)
    with traced() as calls, torch.no_grad():
        close(block(x), reference.model.layers[0].mlp(x))
    assert calls == [("all_reduce", (0, 1), x.nbytes)]
    base, whole = small_pair(mesh, "qwen2_moe", kind=AutoModel)
    close(base(tokens(1, 5))[0], whole(tokens(1, 5))[0])


def test_routed_and_shared_experts_cost_one_all_reduce_at_any_width():
    run_ranks(2, one_block)


@torch.no_grad()
def latent_cache(mesh, path):
    model, reference = small_pair(mesh, "deepseek_v3")
    ids, sharded = tokens(1, 24), tpa.ShardedCache(model, 24)
    expected = reference(ids)
    if path.exists():
        sharded.load(path)
    else:
        model(ids[:, :20], past_key_values=sharded)
        sharded.save(path)
    close(model(ids[:, 20:], past_key_values=sharded).logits, expected.logits[:, 20:], 1e-4)
    narrow = tpa.ShardedCache(model, 24, dtype=torch.float8_e4m3fn)
    model(ids[:, :20], past_key_values=narrow)
    rounded = model(ids[:, 20:], past_key_values=narrow).logits
    assert 0 < (rounded - expected.logits[:, 20:]).norm() < 0.15 * rounded.norm()
    return sharded.nbytes


def test_the_ranks_together_store_one_latent_cache_which_loads_at_another_size(tmp_path):
    for ranks in (3, 2):
        assert sum(run_ranks(ranks, latent_cache, tmp_path / "cache")) == 4 * 24 * (12 + 4) * 4


def lora(family, **options):
    from peft import LoraConfig

    latent = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]
    targets = [*(latent if family == "deepseek_v3" else ["q_proj", "k_proj", "v_proj"]), "o_proj"]
    return LoraConfig(**{"r": 2, "target_modules": targets, "init_lora_weights": False} | options)


@cache
def one_process(family):
    model = small_model(small_config(family))
    return fit(model, adam(model), range(2)), dict(model.state_dict())


def two_steps(mesh, family, wrapper, folder):
    model, _ = small_pair(mesh, family)
    if wrapper.startswith("zero"):
        engine = start(mesh, model, configured(int(wrapper[-1])))
        return fit_engine(engine, range(2), mesh), tpa.full_state_dict(engine)
    model = tpa.data_parallel(model, mesh, shard=wrapper == "fsdp")
    optimizer = adam(model)
    if resumes := folder.exists():
        tpa.load_checkpoint(folder, model, optimizer)
    history = fit(model, optimizer, [int(resumes)], mesh)
    tpa.save_checkpoint(folder, model, optimizer)
    return history, tpa.full_state_dict(model)


@pytest.mark.parametrize(
    "family", ["qwen2_moe", *map(slow, ["gpt_oss", "deepseek_v3", "glm4", "olmo3"])]
)
def test_a_checkpoint_under_fsdp_goes_on_at_another_layout(family, tmp_path):
    run_ranks(4, two_steps, family, "fsdp", tmp_path / "run", tp=2)
    history, state = run_ranks(3, two_steps, family, "ddp", tmp_path / "run")[0]
    close(history, one_process(family)[0][1:])
    close(state, one_process(family)[1], 1e-4)


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "stage"), [("deepseek_v3", 3), ("qwen2_moe", 2), ("gpt_oss", 3), ("olmo3", 3)]
)
def test_deepspeed_matches_one_process(family, stage):
    history, state = run_ranks(4, two_steps, family, f"zero{stage}", None, tp=2)[0]
    close(history, one_process(family)[0])
    close(state, one_process(family)[1], 1e-4)


def adapted(mesh, family, folder):
    import peft

    model, reference = small_pair(mesh, family, True)
    if family == "qwen2_moe":
        with pytest.raises(ValueError, match="LoRA on experts"):
            tpa.get_peft_model(model, lora(family, target_modules="all-linear"))
    model, ids = tpa.get_peft_model(model, lora(family)), tokens(2, 9)
    model.save_pretrained(folder)
    reference = peft.PeftModel.from_pretrained(reference, folder, is_trainable=True).eval()
    for each in (model, reference):
        each(ids, labels=ids, use_cache=False).loss.backward()
    close(tpa.full_gradients(model), gradients(reference), 1e-4)
    assert_generates(CPU, model, reference, {"input_ids": ids}, 2, tpa.ShardedCache(model, 12, 2))


@needs_peft
@pytest.mark.parametrize("family", ["deepseek_v3", *map(slow, ["qwen2_moe", "gpt_oss", "glm4"])])
def test_lora_on_attention_matches_plain_peft(family, tmp_path):
    run_ranks(3, adapted, family, tmp_path)


def untrained(mesh):
    return tpa.full_state_dict(from_config(small_config("gpt_oss"), mesh, torch.float32))


def test_one_seed_gives_the_same_untrained_experts_at_every_size():
    whole = untrained(tpa.Mesh())
    close(run_ranks(3, untrained)[0], whole)
    assert 0.015 < whole["model.layers.0.mlp.experts.gate_up_proj"].std() < 0.025
    assert AutoModelForCausalLM.from_config(small_config("gpt_oss")).load_state_dict(whole)


def jittered(mesh):
    model, reference = small_pair(
        mesh, "mixtral", router_jitter_noise=0.3, output_router_logits=True
    )
    ids = tokens(2, 9)
    enable_recomputation(model)
    for each in (model, reference):
        torch.manual_seed(1)
        each.train()(ids, labels=ids).loss.backward()
    close(tpa.full_gradients(model), gradients(reference), 1e-4)
    assert_generates(
        CPU, model.eval(), reference.eval(), left_padded(9), 2, tpa.ShardedCache(model, 12, 2)
    )
    with torch.autocast("cpu", torch.bfloat16):
        narrow = model(ids, labels=ids).loss
    narrow.backward()
    assert 0 < abs(narrow - reference(ids, labels=ids).loss) < 0.1


def test_ranks_route_alike_with_jitter_recomputation_and_autocast():
    run_ranks(2, jittered)
