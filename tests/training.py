"""Training runs that the tests of DDP, FSDP2, ZeRO and LoRA compare with one process."""

import torch
from torch import nn

import tp_attention as tpa
from tests.models import VOCABULARY, close, tokens
from tp_attention.parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

MICRO_BATCHES = 3
CLIP = 0.05


def micro_batches(step, mesh=None):
    """This replica's rows of three batches of two, which differ in length and count of labels."""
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
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # With the usual epsilon, Adam would blow the rounding of a zero gradient up to a full step.
    return torch.optim.AdamW(trained, lr=1e-2, eps=1e-3, fused=fused)


def fit(model, optimizer, steps, mesh=None, clip=CLIP, dtype=None):
    """Return each step's loss and gradient norm.

    Without a mesh this uses nothing of ours. bfloat16 is autocast.
    """
    history = []
    device = next(model.parameters()).device
    replicas = mesh.dp_size if mesh else 1
    for step in steps:
        total = 0
        for batch in micro_batches(step, mesh):
            batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                loss = model.train()(**batch)["loss"]
            (loss * replicas).backward()
            total += loss.detach()
        if mesh:
            norm = tpa.clip_grad_norm_(model, clip)
            total = mesh.dp.all_reduce(total)
        else:
            norm = nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        history.append([total, norm])
    return torch.tensor(history)


def assert_trained_alike(target, found, reference, initial):
    """`found` and `reference(dtype)` are each a history and a state dict.

    Runs that round are compared by their updates, from the `initial` state dict.
    """
    exact_history, exact_state = reference(None)
    if target.dtype is None:
        close(found[0], exact_history)
        close(found[1], exact_state)
        return

    def updates(state):
        return torch.cat([(state[name] - x).flatten() for name, x in initial.items()])

    def effect(history, state):
        scale = updates(exact_state).norm()
        return {"history": history / exact_history, "updates": updates(state) / scale}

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
        self.norm = nn.LayerNorm(24)
        self.attention = tpa.MultiHeadAttention(24, 6, 0.0, pe=pe)
        self.up = ColumnParallelLinear(24, 31)
        self.down = RowParallelLinear(31, 24)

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
        total = nn.functional.cross_entropy(logits.mT, labels[:, 1:], reduction="sum")
        return {"loss": total / num_items_in_batch}
