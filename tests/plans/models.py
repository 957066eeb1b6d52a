"""Models as users write them, each with its plan. Nothing in their code knows of sharding."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

import tp_attention as tpa
from tests.models import VOCABULARY, tokens

WIDTH = 24
HEAD_DIM = 8


class Attention(nn.Module):
    """Causal grouped-query attention, with its projections in any of five layouts."""

    def __init__(self, heads, kv_heads, layout, extras, dropout):
        super().__init__()
        self.n_head = heads
        self.n_kv_head = kv_heads
        self.n_rep = heads // kv_heads
        self.layout = layout
        self.extras = extras
        q_width, kv_width = heads * HEAD_DIM, kv_heads * HEAD_DIM
        if layout in ("fused", "interleaved"):
            self.qkv = nn.Linear(WIDTH, q_width + 2 * kv_width)
        else:
            self.q = nn.Linear(WIDTH, q_width)
        if layout in ("kv", "interleaved kv"):
            self.kv = nn.Linear(WIDTH, 2 * kv_width)
        if layout == "separate":
            self.k = nn.Linear(WIDTH, kv_width, bias=False)
            self.v = nn.Linear(WIDTH, kv_width)
        self.proj = nn.Linear(q_width, WIDTH)
        self.inner_dropout = nn.Dropout(dropout)
        self.outer_dropout = nn.Dropout(dropout)
        if extras:
            self.q_norm = nn.RMSNorm(HEAD_DIM)
            self.temperature = nn.Parameter(torch.ones(1))
            self.k_scale = nn.Parameter(torch.ones(kv_heads, 1, HEAD_DIM))
            self.v_norm = nn.LayerNorm(kv_width)
            self.distances = nn.Embedding(heads, heads)
            self.gate = nn.Linear(WIDTH, heads)
            self.register_buffer("slopes", torch.rand(heads, 1, 1))
            self.register_buffer("gains", torch.linspace(1, 2, heads), persistent=False)

    def project(self, x):
        """Return q, k and v, each (B, T, its heads, D)."""

        def by_head(y):
            return y.unflatten(2, (-1, HEAD_DIM))

        if self.layout == "fused":
            return by_head(self.qkv(x)).split([self.n_head, self.n_kv_head, self.n_kv_head], 2)
        if self.layout == "interleaved":
            groups = by_head(self.qkv(x)).unflatten(2, (self.n_kv_head, -1))
            return groups[:, :, :, :-2].flatten(2, 3), groups[:, :, :, -2], groups[:, :, :, -1]
        q = by_head(self.q(x))
        if self.layout == "kv":
            return q, *by_head(self.kv(x)).chunk(2, 2)
        if self.layout == "interleaved kv":
            return q, *by_head(self.kv(x)).unflatten(2, (-1, 2)).unbind(3)
        return q, by_head(self.k(x)), by_head(self.v(x))

    def forward(self, x, bias):
        q, k, v = self.project(x)
        if self.extras:
            v = self.v_norm(v.flatten(2)).view(v.shape)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        positions = torch.arange(x.shape[1], device=x.device)
        distance = positions[:, None] - positions
        if self.extras:
            q = self.q_norm(q) * self.temperature * self.gains[:, None, None]
            k = k * self.k_scale
            buckets = distance.clamp(0, self.distances.num_embeddings - 1)
            bias = bias + self.distances(buckets).permute(2, 0, 1) - self.slopes * distance
        k, v = (each.repeat_interleave(self.n_rep, 1) for each in (k, v))
        scores = (q @ k.mT / HEAD_DIM**0.5 + bias).masked_fill(distance < 0, -torch.inf)
        out = (self.inner_dropout(scores.softmax(3)) @ v).transpose(1, 2)
        if self.extras:
            out = out * self.gate(x).sigmoid()[..., None]
        return self.outer_dropout(self.proj(out.flatten(2)))


class GatedMLP(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.hidden = 37
        self.up = nn.Linear(WIDTH, (1 + is_fused) * self.hidden)
        self.gate = None if is_fused else nn.Linear(WIDTH, self.hidden)
        self.act = nn.PReLU()
        self.down = nn.Linear(self.hidden, WIDTH)

    def forward(self, x):
        if self.gate is None:
            gate, up = self.up(x).split(self.hidden, -1)
        else:
            gate, up = self.gate(x), self.up(x)
        return self.down(self.act(gate.tanh()) * up)


class Block(nn.Module):
    def __init__(self, attention, is_fused):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attn = attention
        self.mlp = GatedMLP(is_fused)

    def forward(self, x, bias):
        x = x + self.attn(self.norm(x), bias)
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    """It has tied embeddings, and one learned bias for the heads of all layers."""

    def __init__(self, heads=(6, 2), layout="fused", extras=False, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.settings = SimpleNamespace(heads=heads, layout=layout)
        self.wte = nn.Embedding(VOCABULARY, WIDTH)
        self.head_bias = nn.Parameter(torch.randn(heads[0], 1, 16))
        self.blocks = nn.ModuleList(
            Block(Attention(*heads, layout, extras, dropout), is_fused=layout == "fused")
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.wte.weight
        for parameter in self.parameters():
            parameter.data = 0.3 * (parameter.data + torch.randn_like(parameter) / 3)

    def forward(self, input_ids, labels=None, num_items_in_batch=1):
        x = self.wte(input_ids)
        for block in self.blocks:
            x = block(x, self.head_bias[:, :, : x.shape[1]])
        logits = self.head(x)
        if labels is None:
            return logits
        total = F.cross_entropy(logits[:, :-1].float().mT, labels[:, 1:], reduction="sum")
        return {"loss": total / num_items_in_batch, "logits": logits}


PROJECTIONS = {
    "separate": {"q": "q", "k": "k", "v": "v"},
    "fused": {"qkv": "qkv"},
    "interleaved": {"qkv": "qkv", "interleaved": True},
    "kv": {"q": "q", "kv": "kv"},
    "interleaved kv": {"q": "q", "kv": "kv", "interleaved": True},
}


def plan_for(model):
    heads, kv_heads = model.settings.heads
    layout = model.settings.layout
    return {
        "wte": tpa.VocabParallel(),
        "blocks.*.attn": tpa.AttentionParallel(
            heads,
            num_kv_heads=kv_heads,
            **PROJECTIONS[layout],
            out="proj",
            per_head=["bias", "distances", "gate", "slopes", "gains"],
            per_kv_head=["k_scale", "v_norm"],
            shared=["q_norm", "temperature"],
        ),
        "blocks.*.mlp": tpa.MLPParallel(
            up="up" if layout == "fused" else ["gate", "up"],
            down="down",
            shared=["act"],
            feature_attributes=["hidden"],
        ),
    }


def sharded(model, mesh):
    example = (tokens(2, 7).to(model.wte.weight.device),)
    return tpa.parallelize(model, mesh, plan=plan_for(model), example=example)


class TorchModel(nn.Module):
    """A language model around `nn.Transformer`."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, 20)
        self.transformer = nn.Transformer(20, 5, 2, 2, 33, dropout, "gelu", batch_first=True)
        self.head = nn.Linear(20, VOCABULARY)

    def forward(self, input_ids, labels, num_items_in_batch=1):
        x = self.embedding(input_ids)
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device, x.dtype)
        logits = self.head(self.transformer(x[:, :4], x, tgt_mask=mask))
        total = F.cross_entropy(logits[:, :-1].float().mT, labels[:, 1:], reduction="sum")
        return {"loss": total / num_items_in_batch, "logits": logits}
