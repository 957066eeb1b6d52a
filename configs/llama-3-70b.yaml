# Four nodes of eight 80 GB GPUs, under torchrun: TP within each node, and FSDP2 across them.
# Weights, gradients and Adam's state take 16 bytes a parameter, which is 35 GB on each of 32 GPUs.
model: meta-llama/Meta-Llama-3-70B-Instruct
data: train.jsonl
output: runs/llama-3-70b

tp: 8
fsdp: true
sequence_parallel: true
activation_checkpointing: true
precision: bfloat16

steps: 1000
sequence_length: 8192
batch_size: 32
learning_rate: 1e-5
min_learning_rate: 1e-6
warmup_steps: 50
weight_decay: 0.1
