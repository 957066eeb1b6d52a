"""Train a LoRA adapter with transformers' Trainer. Plain PEFT loads the result on one device.

torchrun --nproc-per-node 2 examples/trainer_lora.py
"""

import torch
from peft import LoraConfig
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, TrainingArguments

import tp_attention as tpa

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

mesh = tpa.init(tp=2)
model = tpa.from_pretrained(NAME, mesh, torch.float32)
lora = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
model = tpa.get_peft_model(model, lora)

tokenizer = AutoTokenizer.from_pretrained(NAME)
rows = []
for number in range(16):
    ids = tokenizer(f"Twice {number} is {2 * number}.")["input_ids"]
    rows.append({"input_ids": ids, "labels": ids})

arguments = TrainingArguments(
    "runs/lora",
    num_train_epochs=1,
    per_device_train_batch_size=4,  # here a "device" is a replica
    learning_rate=1e-3,
    logging_steps=1,
    use_cpu=mesh.device.type == "cpu",
)
trainer = tpa.Trainer(
    model, arguments, train_dataset=rows, data_collator=DataCollatorForSeq2Seq(tokenizer)
)
trainer.train()
trainer.save_model("runs/lora/final")
