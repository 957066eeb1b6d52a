"""What runs around a sharded model's own `forward` and `generate`."""
