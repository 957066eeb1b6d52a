"""Weights and optimizer state into and out of a sharded model."""
