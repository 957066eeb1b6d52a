"""Whatever is particular to a device, and the trial that admits a fast route. It takes tensors and numbers only."""
