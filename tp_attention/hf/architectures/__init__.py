"""The plans of transformers' architectures, and the probe that proves them."""
