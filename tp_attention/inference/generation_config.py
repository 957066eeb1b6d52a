"""What in a model's `generation_config` changes the choice of token."""

from typing import Any

from transformers import GenerationConfig

APPLIED = ("repetition_penalty", "suppress_tokens", "top_k", "top_p", "min_p")
ONLY_WHEN_SAMPLING = (
    "top_k",
    "top_p",
    "min_p",
    "top_h",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
)

# Any setting that stands in none of these lists is refused, so that a new one of transformers' is never ignored.
_OURS_TO_SET = (
    "do_sample",
    "temperature",
    "num_beams",
    "max_length",
    "max_new_tokens",
    "num_return_sequences",
)
_FOR_BEAMS = (
    "early_stopping",
    "length_penalty",
    "diversity_penalty",
    "num_beam_groups",
    "low_memory",
)
_CHANGE_NO_TOKEN = (
    "transformers_version", "max_time", "renormalize_logits", "remove_invalid_values", "return_dict_in_generate",
    "prefill_chunk_size", "continuous_batching_config", "prompt_lookup_num_tokens", "max_matching_ngram_size",
    "target_lookbehind", "speculation_type", "use_mtp",
)  # fmt: skip
_NOR_DO_THOSE_WITH = ("cache", "compile", "assistant", "output_", "pad_token", "decoder_start")
_NEUTRAL_AT_ONE = (
    "repetition_penalty",
    "encoder_repetition_penalty",
    "top_p",
    "typical_p",
    "guidance_scale",
)


def choice_settings(config: GenerationConfig | None) -> dict[str, Any]:
    """The settings that the model has, and that would make `generate` pick other tokens than it does without them."""
    ignored = {*_OURS_TO_SET, *_FOR_BEAMS, *_CHANGE_NO_TOKEN, "bos_token_id", "eos_token_id"}
    settings = {}
    for name in vars(GenerationConfig()) if config else ():
        if (
            name in ignored
            or name.startswith("_")
            or any(word in name for word in _NOR_DO_THOSE_WITH)
        ):
            continue
        value = getattr(config, name, None)
        neutral = 1 if name in _NEUTRAL_AT_ONE else 0
        is_token = name.startswith("forced_")  # whose id may be 0
        if value not in (None, []) and (is_token or value != neutral):
            settings[name] = value
    return settings
