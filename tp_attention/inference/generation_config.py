"""Find the settings in a model's `generation_config` that change the choice of token."""

from typing import Any

from transformers import GenerationConfig

APPLIED = ("repetition_penalty", "suppress_tokens", "top_k", "top_p", "min_p")  # by our sampler
ONLY_WHEN_SAMPLING = (
    "top_k",
    "top_p",
    "min_p",
    "top_h",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
)

# A setting that is neither applied nor ignored below is refused, so that one which a later
# transformers adds never goes unnoticed.
_IGNORED = {
    # Our own arguments decide these.
    "do_sample",
    "temperature",
    "num_beams",
    "max_length",
    "max_new_tokens",
    "num_return_sequences",
    # Only beam search reads these.
    "early_stopping",
    "length_penalty",
    "diversity_penalty",
    "num_beam_groups",
    "low_memory",
    # These change no token.
    "bos_token_id",
    "eos_token_id",
    "transformers_version",
    "max_time",
    "renormalize_logits",
    "remove_invalid_values",
    "return_dict_in_generate",
    "prefill_chunk_size",
    "continuous_batching_config",
    "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
    "target_lookbehind",
    "speculation_type",
    "use_mtp",
}
# Nor does a setting with one of these in its name.
_IGNORED_WORDS = ("cache", "compile", "assistant", "output_", "pad_token", "decoder_start")

_NEUTRAL_AT_ONE = (
    "repetition_penalty",
    "encoder_repetition_penalty",
    "top_p",
    "typical_p",
    "guidance_scale",
)


def choice_settings(config: GenerationConfig | None) -> dict[str, Any]:
    """Return the settings with which `generate` would pick other tokens than without them."""
    if config is None:
        return {}
    settings = {}
    for name in vars(GenerationConfig()):
        value = getattr(config, name, None)
        if not _is_ignored(name) and not _is_neutral(name, value):
            settings[name] = value
    return settings


def _is_ignored(name: str) -> bool:
    return name in _IGNORED or name.startswith("_") or any(word in name for word in _IGNORED_WORDS)


def _is_neutral(name: str, value: object) -> bool:
    if value in (None, []):
        return True
    if name.startswith("forced_"):  # it names a token, whose id may be 0
        return False
    if name in _NEUTRAL_AT_ONE:
        return value == 1
    return value == 0
