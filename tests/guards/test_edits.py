"""What users do to a model, before or after it is sharded, is honoured or refused."""

import copy
import functools
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import tp_attention as tpa
from tests.models import assert_generates, close, gradients, model_pair, tiny_model, tokens
from tests.ranks import run_ranks
from tests.targets import CPU, Exhaustive, Slow, cases

IDS = tokens(2, 9)
RANKS = pytest.mark.parametrize("ranks", [2, 3])


def mix(x):
    """Wrong if it sees a part of the features, or one term of a sum."""
    return x.flip(-1).tanh() + 0.1


def hook_everything(model):
    layer, decoder = model.model.layers[0], model.model
    layer.self_attn.register_forward_hook(lambda _, args, out: (mix(out[0]), *out[1:]))
    layer.mlp.register_forward_pre_hook(lambda _, args: mix(args[0]))
    layer.self_attn.k_proj.register_forward_hook(
        lambda _, args, out: mix(out) * args[0].mean(-1, True)
    )
    layer.self_attn.o_proj.register_forward_hook(lambda _, args, out: mix(out) + args[0][..., -1:])
    layer.mlp.down_proj.register_forward_pre_hook(lambda _, args: mix(args[0]))
    for module in (layer.mlp.up_proj, layer, decoder.norm, decoder.embed_tokens, model.lm_head):
        module.register_forward_hook(lambda _, args, out: mix(out))


def wrap_forwards(model):
    for module in (model.model.layers[1], model.model.layers[1].input_layernorm):
        module.forward = functools.wraps(module.forward)(
            lambda *a, old=module.forward, **k: mix(old(*a, **k))
        )


def delete_a_layer(model):
    del model.model.layers[0]


def copy_a_layer(model):
    model.model.layers.insert(1, copy.deepcopy(model.model.layers[0]))
    model.config.num_hidden_layers += 1


def assert_same(target, model, reference):
    ids = target.put(IDS)
    model.train()(ids, labels=ids).loss.backward()
    reference.train()(IDS, labels=IDS, use_cache=False).loss.backward()
    close(tpa.full_gradients(model), gradients(reference), 1e-4)
    logprobs = reference.eval()(IDS, use_cache=False).logits[:, :-1].log_softmax(2)
    expected = logprobs.gather(2, IDS[:, 1:, None])[..., 0]
    close(tpa.token_logprobs(model.eval(), ids).cpu(), expected, 1e-4)
    reference.config.use_cache = False  # its own `layer_idx` is stale
    for cache in (None, tpa.ShardedCache(model, 20, 2)):
        text = assert_generates(target, model, reference, {"input_ids": IDS}, 3, cache)
    assert [each.token_ids for each in tpa.Engine(model, 99).generate(IDS, 3)] == text[
        :, -3:
    ].tolist()


def honoured(mesh, target, family):
    for edit in (hook_everything, wrap_forwards, delete_a_layer, copy_a_layer):
        for is_before in (True, False):
            reference, model = tiny_model(family), tiny_model(family)
            edit(reference)
            if is_before:
                edit(model)
            target.put(tpa.parallelize(model, mesh))
            if not is_before:
                edit(model)
            assert_same(target, model, reference)


@cases(
    "ranks family",
    [(2, "llama"), (3, "llama"), Slow((3, "ernie4_5"))],
    gpu_float32=[Exhaustive((2, "llama"))],
)
@pytest.mark.filterwarnings("ignore:decoding without a CUDA graph")
def test_hooks_wrapped_forwards_and_moved_layers_give_one_devices_results(target, ranks, family):
    target.run(ranks, honoured, family)


def with_an_adapter(mesh):
    import peft

    model, reference = model_pair(mesh, sequence_parallel=True)
    settings = peft.LoraConfig(r=2, target_modules=["k_proj", "o_proj"], init_lora_weights=False)
    model, reference = tpa.get_peft_model(model, settings), peft.get_peft_model(reference, settings)
    tpa.load_full_state_dict(model, reference.state_dict())
    for each in (model, reference):
        hook_everything(each.base_model.model)
        each.train()(IDS, labels=IDS).loss.backward()
    close(tpa.full_gradients(model), gradients(reference))


def test_a_hook_on_an_adapted_projection_sees_whole_tensors_too():
    pytest.importorskip("peft")
    run_ranks(3, with_an_adapter)


def attention_of(model):
    return model.model.layers[1].self_attn


def own_attention_function(model):
    transformers.AttentionInterface.register(
        "mine", lambda module, q, k, v, *_, **__: (q.transpose(1, 2), None)
    )
    model.config._attn_implementation = "mine"


def other_rotary(model):
    config = copy.deepcopy(model.config)
    config.rope_parameters["rope_theta"] *= 1.01
    model.model.rotary_emb = modeling_llama.LlamaRotaryEmbedding(config)


def without_all_reduce(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.up_proj(x))


def changing(name, value):
    def edit(model):
        model.model.layers[0].register_forward_pre_hook(
            lambda _, a, k: (a, k | {name: value}), with_kwargs=True
        )

    return edit


REFUSED = [
    (own_attention_function, "'mine' is your own"),
    (other_rotary, r"rotary_emb.*config\.rope_parameters"),
    (lambda model: setattr(model.model.rotary_emb, "inv_freq", torch.ones(4)), "rotary_emb"),
    (lambda model: setattr(model.model.rotary_emb, "attention_scaling", 2.0), "rotary_emb"),
    (lambda model: model.model.rotary_emb.register_forward_hook(lambda *_: None), "rotary_emb"),
    (lambda model: setattr(model.config, "is_causal", False), "is_causal=False"),
    (lambda model: setattr(attention_of(model), "is_causal", False), "is_causal=False"),
    (
        lambda model: setattr(attention_of(model).q_proj, "forward", lambda x: x),
        "q_proj has a patched `forward`",
    ),
    (without_all_reduce, "patched `forward`"),
    (
        lambda model: model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None),
        "act_fn has a hook",
    ),
    (
        lambda model: model.model.layers.append(copy.deepcopy(model.model.layers[0])),
        "num_hidden_layers",
    ),
    (lambda model: model.model.layers.__setitem__(1, model.model.layers[0]), "earlier layer again"),
    (changing("attention_mask", torch.zeros(2, 1, 9, 9)), "changed a layer's attention_mask"),
    (changing("position_embeddings", (torch.ones(1, 9, 8),) * 2), "position_embeddings"),
]


def refused(mesh):
    for edit, message in REFUSED:
        model = tiny_model()
        edit(model)
        with pytest.raises(ValueError, match=message):
            tpa.parallelize(model, mesh)(IDS)

        model = tpa.parallelize(tiny_model(), mesh)
        engine = tpa.Engine(model, 300)
        edit(model)
        for call in (model, functools.partial(model.generate, max_new_tokens=1), engine.generate):
            with pytest.raises(ValueError, match=message):
                call(IDS)


@RANKS
def test_the_rest_is_refused_by_name_before_the_first_token(ranks):
    run_ranks(ranks, refused)


def replaced(mesh):
    class Doubling(modeling_llama.LlamaMLP):
        def forward(self, x):
            return 2 * super().forward(x)

    for edit, message in [
        (
            lambda model: setattr(model.model.layers[0].mlp, "__class__", Doubling),
            "mlp was replaced by a Doubling",
        ),
        (
            lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.Softmax(-1)),
            "act_fn mixes",
        ),
        (lambda model: setattr(model, "forward", lambda *_: None), "patched `forward`"),
    ]:
        edit(model := tiny_model())
        with pytest.raises(ValueError, match=message):
            tpa.parallelize(model, mesh)
        assert type(model.lm_head) is nn.Linear and type(attention_of(model).q_proj) is nn.Linear

    model = tiny_model("phi3")
    attention_of(model).qkv_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="qkv_proj has a hook"):
        tpa.parallelize(model, mesh)

    model = tpa.parallelize(tiny_model("qwen2"), mesh)
    delete_a_layer(model)
    with pytest.raises(ValueError, match=r"config\.layer_types"):
        model(IDS)

    model = tpa.parallelize(tiny_model(), mesh)
    hook = (
        attention_of(model).q_proj.register_forward_hook(lambda *_: None)
        if mesh.rank == 0
        else nullcontext()
    )
    with hook, pytest.raises(ValueError, match="layer 1's q_proj has a hook on some ranks only"):
        model(IDS)
    patch = mock.patch.object(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    with patch, pytest.raises(ValueError, match=r"LlamaMLP\.forward was patched"):
        model(IDS)


@RANKS
def test_a_refusal_before_sharding_leaves_the_model_whole(ranks):
    run_ranks(ranks, replaced)


def with_patched_code(mesh):
    def the_same(x):
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)

    with mock.patch.object(modeling_llama, "rotate_half", the_same):
        model, reference = model_pair(mesh)
        close(model(IDS).logits, reference(IDS).logits)
    patch = mock.patch.object(modeling_llama, "rotate_half", lambda x: -the_same(x))
    with patch, pytest.raises(ValueError, match="has been patched, and the output of layer 0"):
        model_pair(mesh)


def test_a_patch_to_transformers_own_code_is_judged_by_what_it_computes():
    run_ranks(2, with_patched_code)


def partly_rotary(mesh):
    for family in ("llama", "mistral", "qwen2", "phi3"):
        model, reference = model_pair(mesh, family, partial_rotary_factor=0.5)
        assert_generates(
            CPU, model, reference, {"input_ids": IDS}, 2, tpa.ShardedCache(model, 12, 2)
        )


@RANKS
def test_partial_rotary_factor_counts_only_where_the_models_own_code_reads_it(ranks):
    run_ranks(ranks, partly_rotary)
