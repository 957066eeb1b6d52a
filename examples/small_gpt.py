"""Shard a small GPT with a fused projection by a plan, and teach it to count.

torchrun --nproc-per-node 2 examples/small_gpt.py

The model has six heads, so it runs on one to six ranks. It keeps its code and its checkpoints.
"""

import torch
import torch.nn.functional as F
from torch import nn

import tp_attention as tpa

WIDTH = 48
HEADS = 6
VOCABULARY = 20
LENGTH = 8


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_head = HEADS  # each rank gets its own number here
        self.c_attn = nn.Linear(WIDTH, 3 * WIDTH)
        self.c_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        batch, length, _ = x.shape
        # A rank has only some of the heads, so no `view` may name the full width.
        q, k, v = self.c_attn(x).view(batch, length, 3, self.n_head, -1).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(y.transpose(1, 2).reshape(batch, length, -1))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_fc = nn.Linear(WIDTH, 4 * WIDTH)
        self.c_proj = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.c_proj(F.gelu(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1 = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.ln_2 = nn.LayerNorm(WIDTH)
        self.mlp = MLP()

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(VOCABULARY, WIDTH)
        self.wpe = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.ln_f = nn.LayerNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, ids):
        x = self.wte(ids) + self.wpe.weight[: ids.shape[1]]
        return self.lm_head(self.ln_f(self.blocks(x)))


def counting(rows):
    """Return rows that count up from a random token."""
    return (torch.randint(VOCABULARY, (rows, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY


PLAN = {
    "blocks.*.attn": tpa.AttentionParallel(HEADS, qkv="c_attn", out="c_proj"),
    "blocks.*.mlp": tpa.MLPParallel(up="c_fc", down="c_proj"),
    "wte": tpa.VocabParallel(),  # and the head, which is tied to it
}

mesh = tpa.init()
torch.manual_seed(0)  # all ranks must build the same weights, and draw the same batches
with mesh.device:
    model = tpa.parallelize(GPT(), mesh, plan=PLAN, example=(counting(2)[:, :-1],))
    if mesh.rank == 0:
        print(tpa.describe(model))

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(60):
        ids = counting(16)
        F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:]).backward()
        tpa.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    # The whole weights load into the unsharded class.
    plain = GPT()
    plain.load_state_dict(tpa.full_state_dict(model))
    following = plain(torch.tensor([[3, 4, 5]])).argmax(2).tolist()
if mesh.rank == 0:
    print(following)
assert following == [[4, 5, 6]]
