"""Small random models, and comparisons."""

import copy

import torch
import transformers

import tp_attention as tpa

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 101
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {"use_sliding_window": True, "attention_bias": True, **MIXED},
    "gemma2": {
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 5,
        **MIXED,
    },
    "gemma3_text": {"final_logit_softcapping": 3.0, "query_pre_attn_scalar": 5, **MIXED},
    "phi3": {"sliding_window": 5, "partial_rotary_factor": 0.5},
    "olmo2": {},
    "granite": {
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "logits_scaling": 2.0,
        "residual_multiplier": 0.7,
    },
}


def tiny_config(family="llama", heads=(6, 2), **changes):
    settings = {
        "hidden_size": -(-32 // heads[0]) * heads[0],  # transformers insists on a multiple
        "intermediate_size": 50,
        "num_hidden_layers": 2,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": 8,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 256,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    return transformers.AutoConfig.for_model(
        family, **copy.deepcopy(settings | FAMILIES.get(family, {}) | changes)
    )


def tiny_model(family="llama", heads=(6, 2), kind=transformers.AutoModelForCausalLM, **changes):
    """The same on every rank, with norm weights and biases that matter.

    It has eager attention, which honours the softcap.
    """
    torch.manual_seed(0)
    model = kind.from_config(tiny_config(family, heads, **changes), attn_implementation="eager")
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.2
    return model.eval()


def model_pair(mesh, *args, sequence_parallel=False, **kwargs):
    """A sharded model and transformers' own."""
    reference = tiny_model(*args, **kwargs)
    return tpa.parallelize(copy.deepcopy(reference), mesh, sequence_parallel), reference


def cast(model, dtype):
    """A copy with weights in `dtype`. RoPE's frequencies stay, as when transformers loads it."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data, parameter.grad = parameter.data.to(dtype or parameter.dtype), None
    return model


def tokens(batch, length, seed=1):
    return torch.randint(
        1, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed)
    )


def left_padded(length=9, pads=(0, 4)):
    mask = torch.arange(length) >= torch.tensor(pads)[:, None]
    return {"input_ids": tokens(len(pads), length) * mask, "attention_mask": mask.long()}


def close(actual, expected, tolerance=None):
    """Equal to rounding: 1e-10 in float64, and 3e-5 in float32."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
        for name in expected:
            try:
                close(actual[name], expected[name], tolerance)
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None
        return
    tolerance = tolerance or (1e-10 if expected.dtype == torch.float64 else 3e-5)
    torch.testing.assert_close(
        actual, expected, atol=tolerance, rtol=0 if expected.dtype == torch.float64 else tolerance
    )


def gradients(model):
    return {
        name: parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


@torch.no_grad()
def assert_generates(target, model, reference, batch, count, cache=None, **options):
    """Each step's logits are those of one pass of `reference` over the same text.

    Unless the target rounds, so are the tokens.
    """
    options |= {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(**target.put(batch), past_key_values=cache, **options)
    text, prompt = out.sequences.cpu(), batch["input_ids"]
    mask = torch.cat(
        [batch.get("attention_mask", torch.ones_like(prompt)), torch.ones_like(text[:, -count:-1])],
        1,
    )

    def one_pass(dtype):
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        return cast(reference, dtype)(text[:, :-1], **inputs).logits[:, -count:]

    target.check(torch.stack(out.logits, 1), one_pass)
    assert text.shape[1] == prompt.shape[1] + count and torch.equal(text[:, :-count], prompt)
    assert target.is_narrow or torch.equal(text[:, -count:], one_pass(None).argmax(-1))
    return text
