# A fine-tune that two CPU cores finish in two minutes: tp-attention train smollm2-135m.yaml --tp 2
# The sample is 32 model-written questions and answers. They teach it to begin with "In short:".
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: sample-train.jsonl
eval_data: sample-eval.jsonl
output: runs/smollm2-135m

steps: 12
sequence_length: 160
batch_size: 2
learning_rate: 1e-4
warmup_steps: 2
eval_every: 6
