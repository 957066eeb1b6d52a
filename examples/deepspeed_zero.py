"""Fine-tune a model with tensor parallelism inside each replica, and ZeRO across the replicas.

torchrun --nproc-per-node 2 examples/deepspeed_zero.py

With 4, 6 or more ranks, ZeRO splits the gradients and the optimizer's state among the pairs.
"""

from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoTokenizer

import tp_attention as tpa

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path("runs/deepspeed")
CONFIG = {
    "train_micro_batch_size_per_gpu": 2,  # here a "GPU" is a replica
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 2**22},
}

mesh = tpa.init(tp=2)
model = tpa.from_pretrained(NAME, mesh, torch.float32).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
engine, *_ = tpa.initialize_deepspeed(model=model, mesh=mesh, config=CONFIG, optimizer=optimizer)

tokenizer = AutoTokenizer.from_pretrained(NAME)
text = " ".join(f"Twice {number} is {2 * number}." for number in range(100))
rows = torch.tensor(tokenizer(text)["input_ids"][:256]).view(8, 32)
sampler = DistributedSampler(rows, num_replicas=mesh.dp_size, rank=mesh.dp_rank)

for batch in DataLoader(rows, batch_size=2, sampler=sampler):
    ids = batch.to(mesh.device)
    loss = engine(ids, labels=ids).loss
    engine.backward(loss)
    engine.step()
    if torch.distributed.get_rank() == 0:
        print(f"loss {loss.item():.3f}, gradient norm {engine.get_global_grad_norm():.3f}")

engine.save_checkpoint(OUTPUT / "checkpoint")
model.save_pretrained(OUTPUT / "final")
