"""Training runs that the tests of DDP, FSDP2, ZeRO and LoRA compare with one process."""

import torch
from torch import nn

import tp_attention as tpa
from tests.models import VOCABULARY, close, tokens
from tp_attention.parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

MICRO_BATCHES, CLIP = 3, 0.05


def micro_batches(step, mesh=None):
    """This replica's rows of three batches of two, each with its own length and count of labels."""
    batches = []
    for index in range(MICRO_BATCHES):
        ids = tokens(2, 7 + 2 * index, step * MICRO_BATCHES + index)
        batches.append((ids, ids.masked_fill(ids % (3 + index) == 0, -100)))
    count = sum(int((labels[:, 1:] != -100).sum()) for _, labels in batches)
    rows = slice(mesh.dp_rank, None, mesh.dp_size) if mesh else slice(None)
    return [
        {"input_ids": ids[rows], "labels": labels[rows], "num_items_in_batch": count}
        for ids, labels in batches
    ]


def adam(model, fused=None):
    # With the usual epsilon, Adam would blow the rounding noise of a zero gradient up to a full step.
    return torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], lr=1e-2, eps=1e-3, fused=fused
    )


def fit(model, optimizer, steps, mesh=None, clip=CLIP, dtype=None):
    """Each step's loss and gradient norm. Without a mesh this uses nothing of ours. bfloat16 is autocast."""
    history, device = [], next(model.parameters()).device
    for step in steps:
        total = 0
        for batch in micro_batches(step, mesh):
            batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                loss = model.train()(**batch)["loss"]
            (loss * (mesh.dp_size if mesh else 1)).backward()
            total += loss.detach()
        norm = (
            tpa.clip_grad_norm_(model, clip)
            if mesh
            else nn.utils.clip_grad_norm_(model.parameters(), clip)
        )
        optimizer.step()
        optimizer.zero_grad()
        history.append([mesh.dp.all_reduce(total) if mesh else total, norm])
    return torch.tensor(history)


def assert_trained_alike(target, found, reference, initial):
    """`found` and `reference(dtype)` are a history and a state dict. Rounded runs are compared by their updates."""
    if target.dtype is None:
        close(found[0], reference(None)[0])
        return close(found[1], reference(None)[1])

    def effect(history, state):
        updates = torch.cat([(state[name] - x).flatten() for name, x in initial.items()])
        return {"history": history / reference(None)[0], "updates": updates / scale}

    scale = torch.cat(
        [(reference(None)[1][name] - x).flatten() for name, x in initial.items()]
    ).norm()
    target.check(effect(*found), lambda dtype: effect(*reference(dtype)))


class Gate(nn.Module):
    """A user's encoding that reads its child's weight without calling it."""

    injection_point = "scores"

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 1)

    def apply_to_scores(self, scores, q_len, k_len, q_offset=0, query=None):
        return scores * self.table.weight[:, :, None]


class Layer(nn.Module):
    def __init__(self, pe):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(24), tpa.MultiHeadAttention(24, 6, 0.0, pe=pe)
        self.up, self.down = ColumnParallelLinear(24, 31), RowParallelLinear(31, 24)

    def forward(self, x):
        normed = self.norm(x)
        x = x + self.attention(normed, normed, normed, torch.ones(x.shape[1], x.shape[1]).tril())
        return x + self.down(self.up(x).tanh())


class OwnModel(nn.Module):
    """A user's model, with one encoding in two layers, tied embeddings and a frozen parameter."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        shared = tpa.T5RelativeBias(6, 8, 16)
        self.embedding = VocabParallelEmbedding(VOCABULARY, 24)
        self.layers = nn.Sequential(Layer(shared), Layer(shared), Layer(Gate()))
        self.head = ColumnParallelLinear(24, VOCABULARY, False, gather_output=True)
        self.head.weight = self.embedding.weight
        self.embedding.weight.data /= 5
        self.layers[0].up.weight.requires_grad_(False)

    def forward(self, input_ids, labels, num_items_in_batch):
        logits = self.head(self.layers(self.embedding(input_ids)))[:, :-1].float()
        return {
            "loss": nn.functional.cross_entropy(logits.mT, labels[:, 1:], reduction="sum")
            / num_items_in_batch
        }
