"""Teach a chat model a required format by GRPO. It samples from the weights that it trains.

torchrun --nproc-per-node 2 examples/grpo_format.py
"""

import re

import torch
from datasets import Dataset
from trl import GRPOConfig

import tp_attention as tpa
from tp_attention.trl import GRPOTrainer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 60
PAIRS = [(a, b) for a in range(1, 10) for b in range(1, 10)]


def score(reply: str, total: int) -> float:
    """Give 1 for just "Answer: <the sum>", and a part of that for each step toward it."""
    reply = reply.strip()
    checks = [
        str(total) in re.findall(r"\d+", reply),
        "answer" in reply.lower(),
        reply.startswith("Answer:"),
        reply == f"Answer: {total}",
    ]
    return sum(checks) / len(checks)


def reward(completions, total, log_metric, **_):
    scores = [
        score(chat[0]["content"], each) for chat, each in zip(completions, total, strict=True)
    ]
    log_metric("exact", scores.count(1.0) / len(scores))
    return scores


def question(a: int, b: int) -> dict:
    text = f"What is {a} + {b}? Reply in the form 'Answer: <number>'."
    return {"prompt": [{"role": "user", "content": text}], "total": a + b}


mesh = tpa.init(tp=2)
model = tpa.from_pretrained(NAME, mesh, torch.float32)
arguments = GRPOConfig(
    "runs/grpo",
    max_steps=STEPS,
    num_generations=8,
    per_device_train_batch_size=32,  # here a "device" is a replica
    max_completion_length=12,
    learning_rate=2e-5,
    gradient_checkpointing=False,
    bf16=False,
    logging_steps=1,
    save_strategy="no",
    use_cpu=mesh.device.type == "cpu",
)
data = Dataset.from_list([question(a, b) for a, b in PAIRS])
trainer = GRPOTrainer(model, reward, arguments, train_dataset=data)
trainer.train()
trainer.save_model("runs/grpo/final")
trainer.save_state()  # trainer_state.json has each step's reward
