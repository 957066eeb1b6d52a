"""transformers' encoders, encoder-decoders, and decoders that are not laid out like Llama.

Their own code attends and caches, on this rank's heads. `layouts.py` has their plans as data.
"""
