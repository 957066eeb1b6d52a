"""Fine-tune a model in a loop of your own. Run it again, and it goes on from its checkpoint.

torchrun --nproc-per-node 2 examples/torchrun_loop.py

With 4, 6 or more ranks, each pair of them is a replica that reads other rows.
"""

from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoTokenizer

import tp_attention as tpa

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path("runs/torchrun-loop")
EPOCHS = 2

mesh = tpa.init(tp=2)
model = tpa.from_pretrained(NAME, mesh, torch.float32).train()
wrapped = tpa.data_parallel(model, mesh)
optimizer = torch.optim.AdamW(wrapped.parameters(), lr=1e-4)

tokenizer = AutoTokenizer.from_pretrained(NAME)
text = " ".join(f"Twice {number} is {2 * number}." for number in range(100))
rows = torch.tensor(tokenizer(text)["input_ids"][:256]).view(8, 32)
# The ranks of a replica must get the same rows, so the sampler counts replicas and not ranks.
sampler = DistributedSampler(rows, num_replicas=mesh.dp_size, rank=mesh.dp_rank)
loader = DataLoader(rows, batch_size=2, sampler=sampler)

first_epoch = 0
if (OUTPUT / "checkpoint" / "checkpoint.json").exists():
    first_epoch = tpa.load_checkpoint(OUTPUT / "checkpoint", wrapped, optimizer)["epochs"]

for epoch in range(first_epoch, EPOCHS):
    sampler.set_epoch(epoch)
    for batch in loader:
        ids = batch.to(mesh.device)
        loss = wrapped(ids, labels=ids).loss
        loss.backward()
        tpa.clip_grad_norm_(wrapped.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if torch.distributed.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")
    # Every rank takes part in saving.
    tpa.save_checkpoint(OUTPUT / "checkpoint", wrapped, optimizer, extra={"epochs": epoch + 1})

model.save_pretrained(OUTPUT / "final")
