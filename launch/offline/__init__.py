"""Generation for many prompts: `LLM`, its ranks, and `tp-attention generate --prompts`."""
