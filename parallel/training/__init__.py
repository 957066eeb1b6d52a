"""Data parallelism, clipping and optimizers for a sharded model, and their guards."""
