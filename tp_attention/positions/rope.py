"""Rotary position embedding, equal to transformers' for every scaling type."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .rotation import Rotation

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")

# What holds where a config is silent.
_DEFAULT_THETA = 10000.0
_DEFAULT_TRAINED_LENGTH = 2048

# The sets of frequencies. Only LongRoPE has the second.
_SHORT_TEXTS = 0
_LONG_TEXTS = 1


def angle_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to work out the angles for tensors of `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def base_frequencies(
    width: int, base: float, dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    """Return the unscaled frequency of each pair among `width` channels, in at least float32."""
    exponents = torch.arange(0, width, 2, dtype=angle_dtype(dtype), device=device) / width
    return 1.0 / base**exponents


def head_size(config: PretrainedConfig) -> int:
    """Return the number of channels of an attention head, which not every config states."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_settings(config: PretrainedConfig, layer_type: str | None = None) -> dict[str, Any]:
    """Return one layer's RoPE settings, spelled as `rope_parameters` spells them.

    The config may also have the older `rope_theta` and `rope_scaling`. The result is part of a
    layer's fingerprint, which users' files hold, so its keys and values must not change.
    """
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    is_by_layer_type = any(isinstance(value, dict) for value in given.values())
    if is_by_layer_type:
        if layer_type not in given:
            raise ValueError(
                "this config has RoPE settings per layer type; "
                f"pass layer_type as one of {list(given)}"
            )
        given = given[layer_type]

    settings = {key: value for key, value in given.items() if value is not None}
    older_type = settings.pop("type", "default")
    settings.setdefault("rope_type", older_type)
    settings.setdefault("rope_theta", getattr(config, "rope_theta", None) or _DEFAULT_THETA)
    rotated_share = getattr(config, "partial_rotary_factor", None) or 1.0
    settings.setdefault("partial_rotary_factor", rotated_share)
    original_length = getattr(config, "original_max_position_embeddings", None)
    if original_length:
        settings["original_max_position_embeddings"] = original_length

    if settings["rope_type"] not in ROPE_TYPES:
        raise ValueError(
            f"RoPE type {settings['rope_type']!r} is not supported; "
            f"use one of {', '.join(ROPE_TYPES)}"
        )
    return settings


def check_positions(position_ids: Tensor, batch: int, length: int) -> None:
    """Raise a `ValueError` unless `position_ids` is (batch or 1, length), or (length,)."""
    shape = tuple(position_ids.shape)
    if shape != (batch, length) and shape != (1, length) and shape != (length,):
        raise ValueError(
            f"position_ids has shape {shape}; expected (batch or 1, length) = ({batch}, {length})"
        )


class _Frequencies:
    """Copies of the frequencies by device and dtype. A copy of the module starts without them."""

    def __init__(self) -> None:
        self.known: dict[tuple[int, torch.device, torch.dtype], Tensor] = {}

    def __reduce__(self) -> tuple:
        return _Frequencies, ()


class RotaryEmbedding(nn.Module):
    """Rotates q and k by their positions, as transformers does for the same config.

    It treats all heads alike and uses no collective. Its frequencies are not buffers, so a cast of
    the model leaves them exact.

    Args:
        config: A transformers config, with RoPE in the old or the new spelling. The type may be
            default, linear, dynamic, yarn, llama3 or longrope.
        layer_type: Whose settings to take, if the config has some for each type of layer.
        partial: If False, all channels turn, whatever the config's `partial_rotary_factor`.

    Attributes:
        attention_scaling: The factor by which the scores are to be multiplied.
        width: How many first channels of each head turn.
        trained_length: The length beyond which dynamic RoPE changes its frequencies.
        short_length: The length beyond which LongRoPE takes its long frequencies.

    Raises:
        ValueError: If the type is unknown, a setting that it needs is missing, or `width` is odd.
    """

    def __init__(
        self, config: PretrainedConfig, layer_type: str | None = None, *, partial: bool = True
    ) -> None:
        super().__init__()
        self.settings = rope_settings(config, layer_type)
        # A config's integer 1 stays as it is, since 1.0 would change the fingerprint.
        if not partial and self.settings["partial_rotary_factor"] != 1:
            self.settings["partial_rotary_factor"] = 1.0
        self.rope_type: str = self.settings["rope_type"]
        self.head_dim = head_size(config)
        self.width = int(self.head_dim * self.settings["partial_rotary_factor"])
        if self.width % 2:
            raise ValueError(f"RoPE rotates pairs of channels, and {self.width} is odd")
        self.trained_length: int = (
            getattr(config, "max_position_embeddings", None) or _DEFAULT_TRAINED_LENGTH
        )
        self.short_length: int = self.settings.get(
            "original_max_position_embeddings", self.trained_length
        )

        self._frequencies = _Frequencies()
        self._scaled: list[Tensor] = []  # transformers' sets of frequencies, if they are scaled
        factor = 1.0
        if self.rope_type != "default":
            frequencies, factor = self._ask_transformers(None)
            self._scaled.append(frequencies)
        if self.rope_type == "longrope":
            long_frequencies, _ = self._ask_transformers(self.short_length + 1)
            self._scaled.append(long_frequencies)

        # transformers multiplies cos and sin by the factor, and so both q and k. If all channels
        # rotate, that is the same as multiplying the scores by its square.
        if self.width == self.head_dim:
            self.attention_scaling = factor**2
            self._table_factor = 1.0
        else:
            self.attention_scaling = 1.0
            self._table_factor = factor

    def extra_repr(self) -> str:
        return f"{self.rope_type}, theta={self.settings['rope_theta']:g}, width={self.width}"

    def forward(self, q: Tensor, k: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor, float]:
        """Rotate the queries and the keys.

        Args:
            q: (B, query heads, Q, D).
            k: (B, KV heads, Q, D).
            position_ids: (B or 1, Q).

        Returns:
            The rotated q and k, and `attention_scaling`, by which to multiply their scores.
        """
        check_positions(position_ids, q.shape[0], q.shape[2])
        rotate = self.rotation(position_ids, q.dtype)
        return rotate(q), rotate(k), self.attention_scaling

    def depends_on_length(self, length: int) -> bool:
        """Whether a text of `length` tokens rotates its first ones otherwise than a short one."""
        if self.rope_type == "dynamic":
            return length > self.trained_length
        if self.rope_type == "longrope":
            return length > self.short_length
        return False

    def regime(self, length: int) -> int:
        """Return a number that is equal for two lengths of a text if its tokens rotate alike."""
        if not self.depends_on_length(length):
            return _SHORT_TEXTS
        if self.rope_type == "dynamic":
            return length
        return _LONG_TEXTS

    def rotation(
        self, position_ids: Tensor, dtype: torch.dtype, planned_length: int | Tensor = 0
    ) -> Rotation:
        """Make the tables for these positions, which can then rotate any number of tensors.

        Args:
            position_ids: (B or 1, Q).
            dtype: That of the tensors to rotate.
            planned_length: The length of the whole prompt, if these are a chunk of it. Dynamic
                RoPE and LongRoPE take their frequencies from it. A tensor of (B or 1, Q) gives
                each token its own, and no token's position then counts for another.

        Returns:
            The tables. Calling them with a tensor of (B, heads, Q, D) rotates it.
        """
        positions = torch.atleast_2d(position_ids)
        frequencies = self._stored(_SHORT_TEXTS, positions.device, dtype)
        if self.rope_type == "longrope":
            is_long = _text_lengths(positions, planned_length) > self.short_length
            long_frequencies = self._stored(_LONG_TEXTS, positions.device, dtype)
            frequencies = torch.where(is_long, long_frequencies, frequencies)
        elif self.rope_type == "dynamic":
            lengths = _text_lengths(positions, planned_length)
            frequencies = self._dynamic_frequencies(lengths, frequencies)
        return Rotation.at(positions, frequencies, dtype, self._table_factor)

    def _dynamic_frequencies(self, lengths: Tensor, unscaled: Tensor) -> Tensor:
        """Return dynamic RoPE's frequencies for the `lengths`, which it reads on the host."""
        longest = int(lengths.max())
        if longest <= self.trained_length:
            return unscaled
        if lengths.ndim == 0:
            frequencies, _ = self._ask_transformers(longest)
            return frequencies.to(unscaled)
        distinct, index = lengths.clamp(min=self.trained_length).unique(return_inverse=True)
        by_length = [self._ask_transformers(length)[0] for length in distinct.tolist()]
        return torch.stack(by_length).to(unscaled)[index.squeeze(-1)]

    def _stored(self, which: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Return the frequencies for short or for long texts, copied to the device only once."""
        key = (which, device, dtype)
        if key in self._frequencies.known:
            return self._frequencies.known[key]
        if self._scaled:
            frequencies = self._scaled[which]
        else:
            frequencies = base_frequencies(self.width, self.settings["rope_theta"], dtype, "cpu")
        frequencies = frequencies.to(device, angle_dtype(dtype))
        if not torch.compiler.is_compiling():
            self._frequencies.known[key] = frequencies
        return frequencies

    def _ask_transformers(self, length: int | None) -> tuple[Tensor, float]:
        """Return transformers' frequencies for a text that long, and its factor for cos and sin."""
        config = PretrainedConfig()
        config.head_dim = self.head_dim
        config.hidden_size = self.head_dim
        config.num_attention_heads = 1
        config.max_position_embeddings = self.trained_length
        config.rope_parameters = dict(self.settings)
        try:
            with torch.device("cpu"):  # also while a model is being built on the meta device
                return ROPE_INIT_FUNCTIONS[self.rope_type](config, seq_len=length)
        except KeyError as error:
            raise ValueError(f"RoPE type {self.rope_type!r} needs the setting {error}") from None


def _text_lengths(positions: Tensor, planned_length: int | Tensor) -> Tensor:
    """Return the length of the text: one scalar, or (B or 1, 1, Q, 1) if each token has its own."""
    if isinstance(planned_length, Tensor):
        return (positions[:, None, :, None] + 1).clamp(min=planned_length[:, None, :, None])
    return (positions.max() + 1).clamp(min=planned_length)
