"""A plan says what is sharded. It is data, and the probe proves it."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
from transformers import GPTBigCodeConfig, LlamaForCausalLM

import tp_attention as tpa
from tests.architectures import small_config, small_model, small_pair
from tests.hf.test_sweep import compare
from tests.models import VOCABULARY, close, gradients, tiny_model, tokens
from tests.ranks import run_ranks
from tp_attention.hf.architectures.checks import is_llama_like
from tp_attention.hf.architectures.plans import plan_of
from tp_attention.hf.architectures.roles import ExpertsParallel
from tp_attention.hf.architectures.table import ARCHITECTURES, Architecture
from tp_attention.plans.roles import AttentionParallel, MLPParallel, Replicated, VocabParallel

IDS = tokens(2, 9)


def starcoder_plan(config):
    """Its layers are called `h`, its positions are learned, and one projection makes q, k and v."""
    return {
        "wpe": Replicated(),
        "h.*.attn": AttentionParallel(
            config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            qkv="c_attn",
            interleaved=not config.multi_query,
            out="c_proj",
            head_attributes=["num_heads", "embed_dim"],
            kv_head_attributes=["kv_dim"],
        ),
        "h.*.mlp": MLPParallel(up="c_fc", down="c_proj"),
    }


def starcoder(multi_query=True):
    config = GPTBigCodeConfig(
        vocab_size=VOCABULARY,
        n_embd=80,
        n_head=10,
        n_layer=2,
        n_positions=64,
        multi_query=multi_query,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=None,
    )
    return small_model(config)


def with_plan(plan):
    return mock.patch.dict(ARCHITECTURES, gpt_bigcode=Architecture(layers="h", roles=plan))


def planned(mesh, multi_query, folder):
    assert not is_llama_like(starcoder(multi_query))
    with with_plan(starcoder_plan):
        compare(mesh, starcoder(multi_query), folder)


@pytest.mark.parametrize("multi_query", [True, False])
def test_an_architecture_unlike_llama_needs_a_plan_and_no_other_code(multi_query, tmp_path):
    run_ranks(3, planned, multi_query, tmp_path)


def changed(pattern, **changes):
    def plan(config):
        roles = starcoder_plan(config)
        if changes:
            roles[pattern] = dataclasses.replace(roles[pattern], **changes)
        else:
            del roles[pattern]
        return roles

    return plan


WRONG_PLANS = [
    (changed("h.*.attn", interleaved=False), "the output of layer 0 .* differs"),
    (changed("h.*.attn", head_attributes=[]), "a probe of it fails"),
    (changed("h.*.attn", out="o_proj"), "h.0.attn has no `o_proj`"),
    (changed("h.*.mlp", up="c_proj"), "h.0.mlp has a `c_fc`, which its plan does not name"),
    (changed("h.*.mlp"), "has a `mlp`, which its plan takes neither"),
    (changed("wpe"), "has a `wpe`"),
]


def wrongly_planned(mesh):
    model = starcoder(multi_query=False)
    expected = model(IDS).logits
    for plan, message in WRONG_PLANS:
        with with_plan(plan), pytest.raises(ValueError, match=message):
            tpa.parallelize(model, mesh)
    assert torch.equal(model(IDS).logits, expected)


def test_a_wrong_plan_is_refused_by_its_cause_and_the_model_stays_whole():
    run_ranks(2, wrongly_planned)


def test_the_roles_come_from_transformers_own_plan():
    model = small_model(small_config("starcoder2"))
    assert plan_of(model)["layers.3.mlp"] == MLPParallel(up=["c_fc"], down="c_proj", shared=[])
    assert plan_of(model)["embed_tokens"] == VocabParallel()
    model.config.base_model_tp_plan = None
    assert "layers.3.mlp" not in plan_of(model)

    roles = plan_of(small_model(small_config("qwen2_moe")))
    assert isinstance(roles["layers.0.mlp"], ExpertsParallel)
    assert roles["layers.0.mlp"].whole == ["gate", "shared_expert_gate"]
    attention = plan_of(small_model(small_config("olmo3")))["layers.0.self_attn"]
    assert (attention.per_head, attention.per_kv_head) == (["q_norm"], ["k_norm"])


def copied(mesh, family):
    model, reference = small_pair(mesh, family)
    twin = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    close(twin(IDS).logits, reference(IDS).logits, 1e-4)


@pytest.mark.parametrize("family", ["glm4", "qwen2_moe"])
def test_a_copy_of_a_hosted_model_runs_on_its_own_weights(family):
    run_ranks(2, copied, family)


def compiled(mesh):
    model, reference = small_pair(mesh, "glm4")
    for each in (torch.compile(model, backend="aot_eager"), reference):
        each.train()(IDS, labels=IDS).loss.backward()
    close(tpa.full_gradients(model), gradients(reference), 1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_hosted_model_compiles():
    run_ranks(2, compiled)


class WithZLoss(LlamaForCausalLM):
    """Its own code reads whole logits, and changes them."""

    def forward(self, input_ids=None, labels=None, **kwargs):
        out = super().forward(input_ids=input_ids, labels=labels, **kwargs)
        if labels is not None:
            out.loss = out.loss + out.logits.logsumexp(-1).square().mean()
        out.logits = out.logits.flip(-1)
        return out


def subclassed(mesh):
    model, reference = tiny_model(), tiny_model()
    model.__class__ = reference.__class__ = WithZLoss
    tpa.parallelize(model, mesh)
    for each in (model, reference):
        each.train()(IDS, labels=IDS).loss.backward()
    close(tpa.full_gradients(model), gradients(reference))
    logprobs = reference.eval()(IDS).logits[:, :-1].log_softmax(2)
    close(tpa.token_logprobs(model.eval(), IDS), logprobs.gather(2, IDS[:, 1:, None])[..., 0])


def test_the_forward_of_a_subclass_sees_whole_logits():
    run_ranks(3, subclassed)


def test_a_setting_that_the_models_code_ignores_does_not_reach_the_loss():
    reference = tiny_model()
    reference.config.final_logit_softcapping = 0.1
    model = tpa.parallelize(copy.deepcopy(reference), tpa.Mesh())
    close(*(each.train()(IDS, labels=IDS).loss for each in (model, reference)))
