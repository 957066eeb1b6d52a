"""Column- and row-parallel layers, and the block that owns their collectives."""
