"""A user's program, for mypy only."""

from typing import assert_type

import torch
from transformers import LlamaConfig, TrainingArguments

import tp_attention as tpa
from tp_attention import ShardedCache, init

mesh = init(tp=2)
assert_type(mesh, tpa.Mesh)
assert_type(mesh.tp_rank, int)
attention = tpa.parallelize(tpa.GroupedQueryAttention(LlamaConfig()), mesh)
assert_type(attention, tpa.GroupedQueryAttention)
assert_type(tpa.full_state_dict(attention), dict[str, torch.Tensor])
assert_type(tpa.parallel.ColumnParallelLinear(4, 4, mesh=mesh).gather_output, bool)
plan = {"": tpa.MLPParallel(up="0", down="1")}
own = tpa.parallelize(torch.nn.Sequential(), mesh, plan=plan, example=(torch.ones(1),))
assert_type(tpa.describe(own), str)

model = tpa.from_pretrained("name", mesh, "float32")
cache = ShardedCache(model, max_tokens=64)
assert_type(cache.nbytes, int)
model.generate(torch.ones(1, 1), max_new_tokens=4, past_key_values=cache)
model.train().save_pretrained("folder")
tpa.Trainer(model, TrainingArguments("run"), train_dataset=[], eval_dataset=None)
assert_type(tpa.clip_grad_norm_(model.parameters(), 1.0), torch.Tensor)
assert_type(
    tpa.whole_tensor_optimizer(model, torch.optim.Muon(model.parameters())), torch.optim.Optimizer
)
assert_type(tpa.Accelerator(mesh, mixed_precision="bf16").num_processes, int)

tpa.form_pretrained("name", mesh)  # type: ignore[attr-defined]
tpa.init(tp="2")  # type: ignore[arg-type]
tpa.ShardedCache(model, max_token=64)  # type: ignore[call-arg]
tpa.parallel.ColumnParallelLinear(4, 4, gather=True)  # type: ignore[call-arg]
print(mesh.tp_rnak)  # type: ignore[attr-defined]
