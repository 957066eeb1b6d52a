"""The parts of `tp-attention verify`."""
