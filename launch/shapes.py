"""Named Llama shapes, for planning and timing without a checkpoint."""

_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
_ROWS = {
    "smollm2-135m": (576, 1536, 30, 9, 3, 49152),
    "llama-3-8b": (4096, 14336, 32, 32, 8, 128256),
    "llama-3-70b": (8192, 28672, 80, 64, 8, 128256),
}
SHAPES = {
    name: dict(zip(_KEYS.split(), row, strict=True))
    | {"tie_word_embeddings": name == "smollm2-135m", "max_position_embeddings": 131072}
    for name, row in _ROWS.items()
}
