"""Blocks that run a model's own code on this rank's shards. Every plan is applied as these."""
