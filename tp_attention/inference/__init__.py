"""Generation: `ShardedCache` for transformers' `generate`, and `Engine` for many prompts."""
