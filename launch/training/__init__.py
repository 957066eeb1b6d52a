"""What `tp-attention train` is made of: its settings, model, loop, metrics and output folder."""
