"""Losses and log-probabilities over a vocabulary that is split among the ranks."""
