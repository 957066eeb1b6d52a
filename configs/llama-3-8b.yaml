# One node of eight 80 GB GPUs: tp-attention train llama-3-8b.yaml data=yours.jsonl
model: meta-llama/Meta-Llama-3-8B-Instruct
data: train.jsonl
output: runs/llama-3-8b

tp: 8
sequence_parallel: true
precision: bfloat16

steps: 1000
sequence_length: 8192
batch_size: 16
learning_rate: 2e-5
min_learning_rate: 2e-6
warmup_steps: 50
weight_decay: 0.1
