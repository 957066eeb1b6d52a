"""Decode steps that are prepared once, and then run on bare weights without calling any layer."""
