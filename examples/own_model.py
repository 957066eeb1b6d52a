"""Build an encoder-decoder from our modules, teach it to reverse a sequence, and decode it.

torchrun --nproc-per-node 2 examples/own_model.py

The model has six heads, so it runs on one to six ranks. Its code never mentions them.
"""

import torch
from torch import nn

import tp_attention as tpa
from tp_attention.parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

WIDTH = 48
HEADS = 6
VOCABULARY = 11  # token 0 starts the output
LENGTH = 4


class Layer(nn.Module):
    def __init__(self, encoding, has_cross_attention):
        super().__init__()
        self.self_norm = nn.LayerNorm(WIDTH)
        self.self_attention = tpa.MultiHeadAttention(WIDTH, HEADS, dropout=0.0, pe=encoding)
        if has_cross_attention:
            self.cross_norm = nn.LayerNorm(WIDTH)
            self.cross_attention = tpa.MultiHeadAttention(WIDTH, HEADS, dropout=0.0)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(
            ColumnParallelLinear(WIDTH, 2 * WIDTH), nn.GELU(), RowParallelLinear(2 * WIDTH, WIDTH)
        )

    def forward(self, x, memory=None, mask=None, cache=None, offset=0):
        normed = self.self_norm(x)
        x = x + self.self_attention(normed, normed, normed, mask, cache, offset)
        if memory is not None:
            x = x + self.cross_attention(self.cross_norm(x), *memory)
        return x + self.mlp(self.mlp_norm(x))


class Reverser(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = VocabParallelEmbedding(VOCABULARY, WIDTH)
        self.positions = tpa.LearnedPE(WIDTH, LENGTH)
        self.encoder = Layer(tpa.ALiBiPE(HEADS), has_cross_attention=False)
        self.decoder = Layer(tpa.RotaryPE(WIDTH // HEADS), has_cross_attention=True)
        self.head = ColumnParallelLinear(WIDTH, VOCABULARY, gather_output=True)

    def encode(self, source):
        """Return the keys and values of the source, which every step of decoding reuses."""
        encoded = self.encoder(self.positions(self.embedding(source)))
        return self.decoder.cross_attention.project_memory(encoded)

    def decode(self, tokens, memory, mask=None, cache=None, offset=0):
        x = self.positions(self.embedding(tokens), offset)
        return self.head(self.decoder(x, memory, mask, cache, offset))


def train(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    causal_mask = torch.ones(LENGTH, LENGTH).tril()
    for _ in range(150):
        source = torch.randint(1, VOCABULARY, (64, LENGTH))
        target = source.flip(1)
        shifted = nn.functional.pad(target[:, :-1], (1, 0))
        logits = model.decode(shifted, model.encode(source), causal_mask)
        nn.functional.cross_entropy(logits.mT, target).backward()
        tpa.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def reverse(model, source):
    memory = model.encode(torch.tensor([source]))
    cache = {}
    token = torch.tensor([[0]])
    result = []
    for offset in range(LENGTH):
        token = model.decode(token, memory, cache=cache, offset=offset).argmax(-1)
        result.append(token.item())
    return result


mesh = tpa.init()
torch.manual_seed(0)  # all ranks must build the same weights, and draw the same batches
with mesh.device:
    model = tpa.parallelize(Reverser(), mesh)
    train(model)
    result = reverse(model, [3, 1, 4, 9])
if mesh.tp_rank == 0:
    print(result)
assert result == [9, 4, 1, 3]
