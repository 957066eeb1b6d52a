"""Who holds what: the head plan, and each parameter's shard as data."""
