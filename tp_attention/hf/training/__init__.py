"""LoRA, Accelerate and transformers' Trainer for a sharded model."""
