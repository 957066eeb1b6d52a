"""The `tp-attention` command."""
