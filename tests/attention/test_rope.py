import pytest
import torch
from transformers import LlamaConfig, Phi3Config, PretrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding, apply_rotary_pos_emb

from tests.attention import formulas
from tests.models import close
from tp_attention import RotaryEmbedding

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "max_position_embeddings": 64}
ORIGINAL = {"original_max_position_embeddings": 16}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.7, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, **ORIGINAL},
    {
        "rope_type": "llama3",
        "factor": 4.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **ORIGINAL,
    },
    {
        "rope_type": "longrope",
        "factor": 4.0,
        "short_factor": [1.5] * 8,
        "long_factor": [5.0] * 8,
        **ORIGINAL,
    },
]


def assert_same_scores(ours, theirs):
    for start in (0, 10, 11, 58, 59, 131066):
        q, k = torch.randn(2, 1, 2, 6, 16)
        positions = torch.arange(start, start + 6)[None]
        our_q, our_k, scaling = ours(q, k, positions)
        their_q, their_k = apply_rotary_pos_emb(q, k, *theirs(q, positions))
        close(our_q @ our_k.mT * scaling, their_q @ their_k.mT)


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
@pytest.mark.parametrize("spelling", ["new", "old"])
def test_scores_equal_transformers_on_both_sides_of_each_limit(scaling, spelling):
    config = given = LlamaConfig(**SIZES, rope_parameters={"rope_theta": 500.0, **scaling})
    if spelling == "old":
        given = PretrainedConfig(**SIZES)
        given.rope_theta = 500.0
        given.rope_scaling = {key.removeprefix("rope_"): value for key, value in scaling.items()}
    assert_same_scores(RotaryEmbedding(given), LlamaRotaryEmbedding(config))


def test_partial_rotary_scales_the_tables_and_not_the_scores():
    scaling = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [5.0] * 4}
    config = Phi3Config(**SIZES, **ORIGINAL, partial_rotary_factor=0.5, rope_parameters=scaling)
    assert RotaryEmbedding(config).attention_scaling == 1
    assert_same_scores(RotaryEmbedding(config), Phi3RotaryEmbedding(config))


def test_casts_and_autocast_leave_the_angles_exact():
    rope = RotaryEmbedding(LlamaConfig(**SIZES)).bfloat16()
    q = torch.randn(1, 2, 3, 16)
    positions = torch.tensor([[256, 257, 131071]])
    exact = formulas.rotate(q.double(), positions)
    close(rope(q.double(), q.double(), positions)[0], exact)
    with torch.autocast("cpu", torch.bfloat16):
        assert (rope(q.bfloat16(), q.bfloat16(), positions)[0] - exact).abs().max() < 0.04


@pytest.mark.parametrize(
    "scaling", [s for s in SCALINGS if s["rope_type"] != "dynamic"], ids=lambda s: s["rope_type"]
)
def test_static_types_never_read_a_value_on_the_host(scaling):
    q = torch.empty(1, 2, 3, 16, device="meta")
    rope = RotaryEmbedding(LlamaConfig(**SIZES, rope_parameters=dict(scaling)))
    assert rope(q, q, torch.arange(3, device="meta")[None])[0].shape == q.shape
