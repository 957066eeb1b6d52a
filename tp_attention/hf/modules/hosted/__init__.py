"""Blocks that cut a model's weights, and run the model's own code on this rank's share."""
