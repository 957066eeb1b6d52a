"""Triton kernels for the decode step. Their plain twin is `cache.attention.decode`."""
