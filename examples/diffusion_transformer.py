"""Shard a diffusion transformer by a plan, and train it by flow matching to draw two pictures.

torchrun --nproc-per-node 2 examples/diffusion_transformer.py

Its blocks have norms of one head, a learned bias for each head, cross-attention to a prompt, a
gated MLP, and adaLN, whose modulation stays whole.
"""

import torch
import torch.nn.functional as F
from torch import nn

import tp_attention as tpa

WIDTH = 48
HEADS = 6
HEAD_SIZE = WIDTH // HEADS
PATCHES = 4
PATCH_SIZE = 4


def by_head(x):
    """Turn (B, tokens, heads × size) into (B, heads, tokens, size), for any number of heads."""
    return x.unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.q_norm = nn.RMSNorm(HEAD_SIZE)
        self.k_norm = nn.RMSNorm(HEAD_SIZE)
        self.position_bias = nn.Parameter(torch.zeros(HEADS, PATCHES, PATCHES))
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (by_head(part) for part in self.qkv(x).chunk(3, 2))
        y = F.scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), v, self.position_bias)
        return self.proj(y.transpose(1, 2).flatten(2))


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Linear(WIDTH, WIDTH)
        self.kv = nn.Linear(WIDTH, 2 * WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, prompt):
        k, v = (by_head(part) for part in self.kv(prompt).chunk(2, 2))
        y = F.scaled_dot_product_attention(by_head(self.q(x)), k, v)
        return self.proj(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.attn = SelfAttention()
        self.cross = CrossAttention()
        self.gate_and_up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.modulation = nn.Linear(WIDTH, 3 * WIDTH)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)

    def forward(self, x, time, prompt):
        shift, scale, strength = self.modulation(time).chunk(3, 2)
        x = x + strength * self.attn(self.norm(x) * (1 + scale) + shift)
        x = x + self.cross(self.norm(x), prompt)
        gate, up = self.gate_and_up(self.norm(x) * (1 + scale) + shift).chunk(2, 2)
        return x + self.down(F.silu(gate) * up)


class DiT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Linear(PATCH_SIZE, WIDTH)
        self.positions = nn.Parameter(torch.randn(PATCHES, WIDTH))
        self.time = nn.Sequential(nn.Linear(1, WIDTH), nn.SiLU())
        self.prompts = nn.Embedding(2, 3 * WIDTH)  # three tokens for each picture
        self.blocks = nn.ModuleList([Block(), Block()])
        self.out = nn.Linear(WIDTH, PATCH_SIZE)

    def forward(self, noisy, time, label):
        """Predict the way from noise to the picture. `noisy` is (B, patches, size), `time` (B,)."""
        x = self.patches(noisy) + self.positions
        time = self.time(time[:, None, None])
        prompt = self.prompts(label).unflatten(1, (3, WIDTH))
        for block in self.blocks:
            x = block(x, time, prompt)
        return self.out(x)


PLAN = {
    "blocks.*.attn": tpa.AttentionParallel(
        HEADS, qkv="qkv", out="proj", shared=["q_norm", "k_norm"], per_head=["position_bias"]
    ),
    "blocks.*.cross": tpa.AttentionParallel(HEADS, q="q", kv="kv", out="proj"),
    "blocks.*": tpa.MLPParallel(up="gate_and_up", down="down"),
}


def train(model, pictures):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(120):
        label = torch.randint(2, (32,))
        time = torch.rand(32)
        noise = torch.randn(32, PATCHES, PATCH_SIZE)
        noisy = torch.lerp(noise, pictures[label], time[:, None, None])
        F.mse_loss(model(noisy, time, label), pictures[label] - noise).backward()
        tpa.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def draw(model, steps=10):
    x = torch.randn(2, PATCHES, PATCH_SIZE)
    for step in range(steps):
        x = x + model(x, torch.full((2,), step / steps), torch.arange(2)) / steps
    return x


mesh = tpa.init()
torch.manual_seed(0)  # all ranks must build the same weights, and draw the same noise
with mesh.device:
    pictures = torch.stack([torch.eye(PATCHES), torch.ones(PATCHES, PATCH_SIZE).triu()]) * 2 - 1
    example = (pictures, torch.rand(2), torch.arange(2))
    model = tpa.parallelize(DiT(), mesh, plan=PLAN, example=example)
    train(model, pictures)
    drawn = draw(model)
if mesh.rank == 0:
    print(drawn.round().int())
assert torch.equal(drawn.sign(), pictures)
