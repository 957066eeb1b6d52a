"""Many prompts: `LLM`, its ranks, and `generate --prompts`."""
