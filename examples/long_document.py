"""Answer several questions on one document, which the model reads only once.

torchrun --nproc-per-node 2 examples/long_document.py

Each rank caches only its own heads, so more ranks fit a longer document.
"""

import torch
from transformers import AutoTokenizer

import tp_attention as tpa

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["When did the bridge open?", "What is the bridge made of?"]

filler = " ".join(f"On day {day} the river was calm." for day in range(1, 41))
document = f"The bridge opened in 1932. {filler} The bridge is made of steel."

mesh = tpa.init()
model = tpa.from_pretrained(NAME, mesh, torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME)
cache = tpa.ShardedCache(model, max_tokens=2048)

for question in QUESTIONS:
    chat = [{"role": "user", "content": f"{document}\n\n{question}"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    inputs = inputs.to(mesh.device)
    # Pass the whole text each time. The cache keeps the part that the last text also began with.
    out = model.generate(**inputs, past_key_values=cache, max_new_tokens=16, do_sample=False)
    answer = out[0, inputs["input_ids"].shape[1] :]
    if mesh.tp_rank == 0:
        print(question, tokenizer.decode(answer, skip_special_tokens=True))
