"""The ways in which transformers' models name the parts of an attention and of an MLP.

transformers has no plan for these models, but most of them copy one of a few layouts. A module gets
the first role here that fits it, and the probe proves the result. The numbers of heads are
placeholders, since each module has its own.
"""

from typing import Any

from ...plans.roles import AttentionParallel, MLPParallel


def _separate(q: str, k: str, v: str, out: str, **more: Any) -> AttentionParallel:
    return AttentionParallel(1, q=q, k=k, v=v, out=out, **more)


_NORMS_OF_ONE_HEAD = ["q_norm", "k_norm"]
_SWIN_TABLE = "relative_position_bias_table"

ATTENTION_LAYOUTS = [
    # BART, Whisper, CLIP, SigLIP, OPT, GPT-J, Wav2Vec2
    _separate("q_proj", "k_proj", "v_proj", "out_proj"),
    # ViT, DINOv2, Swin
    _separate(
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
        shared=_NORMS_OF_ONE_HEAD,
        per_head={f"relative_position_bias.{_SWIN_TABLE}": 1},
    ),
    # BERT, RoBERTa, ELECTRA, RoFormer
    _separate(
        "self.query",
        "self.key",
        "self.value",
        "output.dense",
        per_head={f"self.{_SWIN_TABLE}": 1},
        shared=["sinusoidal_pos"],
    ),
    # YOLOS, VideoMAE
    _separate("attention.query", "attention.key", "attention.value", "output.dense"),
    # ALBERT
    _separate("query", "key", "value", "dense"),
    # DistilBERT
    _separate("q_lin", "k_lin", "v_lin", "out_lin"),
    # MPNet, whose encoder makes one bias for all layers
    _separate("attn.q", "attn.k", "attn.v", "attn.o", per_head=["position_bias"]),
    # T5, whose first layer hands its own heads' bias on to the others
    _separate("q", "k", "v", "o", per_head=["relative_attention_bias"]),
    # CTRL
    _separate("Wq", "Wk", "Wv", "dense", head_attributes=["num_heads", "d_model_size"]),
    # GPT-2's cross-attention, and GPT-2
    AttentionParallel(1, q="q_attn", kv="c_attn", out="c_proj"),
    AttentionParallel(1, qkv="c_attn", out="c_proj"),
    # ModernBERT, and its decoder
    AttentionParallel(1, qkv="Wqkv", out="Wo"),
    _separate("q_proj", "k_proj", "v_proj", "Wo"),
    # MPT, whose ALiBi is an argument
    AttentionParallel(1, qkv="Wqkv", out="out_proj", per_head=["position_bias"]),
    # BLOOM, whose ALiBi is an argument, and Falcon, which adds it to the mask
    AttentionParallel(
        1,
        qkv="query_key_value",
        interleaved=True,
        out="dense",
        per_head=["alibi", "attention_mask"],
    ),
    # the vision models that come from timm
    AttentionParallel(1, qkv="qkv", out="proj", shared=_NORMS_OF_ONE_HEAD),
    AttentionParallel(1, qkv="attention.qkv", out="output.dense"),
]

MLP_LAYOUTS = [
    MLPParallel(up="fc1", down="fc2"),  # BART, Whisper, CLIP, ViT, OPT
    MLPParallel(up="intermediate.dense", down="output.dense"),  # BERT
    MLPParallel(up=["gate_proj", "up_proj"], down="down_proj"),  # DINOv2's largest
    MLPParallel(up="gate_up_proj", down="down_proj"),
    MLPParallel(up="up_proj", down="down_proj"),  # MPT
    MLPParallel(up="linear_fc1", down="linear_fc2"),  # Qwen's vision tower
    MLPParallel(up="c_fc", down="c_proj"),  # GPT-2
    MLPParallel(up="wi", down="wo"),  # T5
    MLPParallel(up=["wi_0", "wi_1"], down="wo"),  # Flan-T5
    MLPParallel(up="Wi", down="Wo"),  # ModernBERT
    MLPParallel(up="dense_h_to_4h", down="dense_4h_to_h"),  # BLOOM, Falcon
    MLPParallel(up="fc_in", down="fc_out"),  # GPT-J
    MLPParallel(up="lin1", down="lin2"),  # DistilBERT
    MLPParallel(up="ffn", down="ffn_output"),  # ALBERT
    MLPParallel(up="intermediate_dense", down="output_dense"),  # Wav2Vec2
    MLPParallel(up="weights_in", down="weights_out"),  # DINOv2's largest, in transformers 5.17
    MLPParallel(up="ffn.0", down="ffn.2"),  # CTRL
]

# Where a module or its config has the number of its query heads.
HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
