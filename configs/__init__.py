"""Ready training and DeepSpeed configurations."""
