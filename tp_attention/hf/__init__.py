"""Adapters for transformers, PEFT and Trainer."""
