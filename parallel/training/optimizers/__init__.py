"""Optimizers on shards: finding out whether one needs whole tensors, and giving it those."""
