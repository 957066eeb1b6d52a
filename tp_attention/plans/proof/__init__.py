"""Prove a plan: the model must compute the same sharded as whole, forward and backward."""
