"""Other code takes a shard for the whole. These files make it right, or stop it before it does harm."""
