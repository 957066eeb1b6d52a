"""Other code takes a shard for the whole. The guards correct it, or stop it before it does harm."""
