"""Whatever is particular to a device, and the trial that a fast route must pass.

A fast route is a kernel, a private op or a CUDA graph. Each has a plain twin, which does the same
work with PyTorch's public operations. This package takes tensors and numbers only, and knows
nothing of modules or ranks.
"""
