"""Positional encodings: RoPE for the causal layers, and those that `MultiHeadAttention` takes."""
