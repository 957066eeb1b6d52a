"""Shard a model where it stands. Its modules keep their classes' code and their parameters' names.

Each projection makes its own collective, so whatever the model's code does between the input
projections and the output projection happens on this rank's share, and all else on whole tensors.
"""
