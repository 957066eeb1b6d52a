"""CUDA graphs of the decode step, and the trials of what runs inside them."""
