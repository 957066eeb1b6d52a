"""DeepSpeed's ZeRO over the data-parallel group of a sharded model."""
