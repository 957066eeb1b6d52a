"""The modules that run a transformers model's attention and MLPs on shards."""
