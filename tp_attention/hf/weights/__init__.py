"""Weights on their way into and out of a sharded transformers model."""
