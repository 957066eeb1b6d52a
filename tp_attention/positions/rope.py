"""Rotary position embedding, equal to transformers' for every scaling type."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .rotation import Rotation

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")


def angle_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def base_frequencies(
    width: int, base: float, dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    return 1.0 / base ** (
        torch.arange(0, width, 2, dtype=angle_dtype(dtype), device=device) / width
    )


def head_size(config: PretrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_settings(config: PretrainedConfig, layer_type: str | None = None) -> dict[str, Any]:
    """One layer's RoPE settings in today's spelling, from `rope_parameters` or `rope_theta` and `rope_scaling`."""
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if any(isinstance(value, dict) for value in given.values()):
        if layer_type not in given:
            raise ValueError(
                f"this config has RoPE settings per layer type; pass layer_type as one of {list(given)}"
            )
        given = given[layer_type]
    settings = {key: value for key, value in given.items() if value is not None}
    settings.setdefault("rope_type", settings.pop("type", "default"))
    settings.setdefault("rope_theta", getattr(config, "rope_theta", None) or 10000.0)
    settings.setdefault(
        "partial_rotary_factor", getattr(config, "partial_rotary_factor", None) or 1.0
    )
    if original := getattr(config, "original_max_position_embeddings", None):
        settings["original_max_position_embeddings"] = original
    if settings["rope_type"] not in ROPE_TYPES:
        raise ValueError(
            f"RoPE type {settings['rope_type']!r} is not supported; use one of {', '.join(ROPE_TYPES)}"
        )
    return settings


class _Frequencies:
    """Copies by device and dtype, kept apart from the module's settings."""

    def __init__(self) -> None:
        self.known: dict[tuple, Tensor] = {}

    def __reduce__(self) -> tuple:
        return _Frequencies, ()


class RotaryEmbedding(nn.Module):
    """(q, k, position_ids) -> (q, k, attention_scaling), for q and k of (B, heads, Q, D) and positions of (B or 1, Q).

    The scores are to be multiplied by `attention_scaling`. Frequencies are no buffers, so casts leave them exact.
    """

    def __init__(
        self, config: PretrainedConfig, layer_type: str | None = None, *, partial: bool = True
    ) -> None:
        """Without `partial`, all channels turn, whatever the config's `partial_rotary_factor`."""
        super().__init__()
        self.settings = rope_settings(config, layer_type)
        if not partial and self.settings["partial_rotary_factor"] != 1:
            self.settings["partial_rotary_factor"] = 1.0
        self.rope_type: str = self.settings["rope_type"]
        self.head_dim = head_size(config)
        self.width = int(self.head_dim * self.settings["partial_rotary_factor"])
        if self.width % 2:
            raise ValueError(f"RoPE rotates pairs of channels, and {self.width} is odd")
        self.trained_length: int = getattr(config, "max_position_embeddings", None) or 2048
        self.short_length: int = self.settings.get(
            "original_max_position_embeddings", self.trained_length
        )
        self._frequencies = _Frequencies()
        self._scaled: list[Tensor] = []
        factor = 1.0
        if self.rope_type != "default":
            frequencies, factor = self._ask_transformers(None)
            self._scaled.append(frequencies)
        if self.rope_type == "longrope":
            self._scaled.append(self._ask_transformers(self.short_length + 1)[0])
        # transformers multiplies cos and sin, so q and k both: the scores get the square, if all channels rotate.
        self.attention_scaling, self._table_factor = (
            (factor**2, 1.0) if self.width == self.head_dim else (1.0, factor)
        )

    def extra_repr(self) -> str:
        return f"{self.rope_type}, theta={self.settings['rope_theta']:g}, width={self.width}"

    def forward(self, q: Tensor, k: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor, float]:
        check_positions(position_ids, q.shape[0], q.shape[2])
        rotate = self.rotation(position_ids, q.dtype)
        return rotate(q), rotate(k), self.attention_scaling

    def depends_on_length(self, length: int) -> bool:
        """Whether a text this long rotates its first tokens otherwise than a short one does."""
        return length > {"dynamic": self.trained_length, "longrope": self.short_length}.get(
            self.rope_type, length
        )

    def regime(self, length: int) -> int:
        """Equal for two lengths of a text at which its tokens are rotated alike."""
        return (
            0
            if not self.depends_on_length(length)
            else length
            if self.rope_type == "dynamic"
            else 1
        )

    def rotation(
        self, position_ids: Tensor, dtype: torch.dtype, planned_length: int | Tensor = 0
    ) -> Rotation:
        """A chunk of a prompt takes its frequencies from the prompt's whole `planned_length`.

        Given as a tensor, that is each token's own, and no token's position counts for another.
        """
        positions = torch.atleast_2d(position_ids)
        frequencies = self._stored(0, positions.device, dtype)
        if self.rope_type in ("longrope", "dynamic"):
            last = (
                positions[:, None, :, None]
                if isinstance(planned_length, Tensor)
                else positions.max()
            )
            planned = (
                planned_length[:, None, :, None]
                if isinstance(planned_length, Tensor)
                else planned_length
            )
            lengths = (last + 1).clamp(min=planned)
            if self.rope_type == "longrope":
                long = self._stored(1, positions.device, dtype)
                frequencies = torch.where(lengths > self.short_length, long, frequencies)
            elif (longest := int(lengths.max())) > self.trained_length and not lengths.ndim:
                frequencies = self._ask_transformers(longest)[0].to(frequencies)
            elif longest > self.trained_length:
                kinds, which = lengths.clamp(min=self.trained_length).unique(return_inverse=True)
                each = [self._ask_transformers(length)[0] for length in kinds.tolist()]
                frequencies = torch.stack(each).to(frequencies)[which.squeeze(-1)]
        return Rotation.at(positions, frequencies, dtype, self._table_factor)

    def _stored(self, which: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        key = (which, device, dtype)
        if key in self._frequencies.known:
            return self._frequencies.known[key]
        found = self._scaled[which] if self._scaled else None
        if found is None:
            found = base_frequencies(self.width, self.settings["rope_theta"], dtype, "cpu")
        found = found.to(device, angle_dtype(dtype))
        if not torch.compiler.is_compiling():
            self._frequencies.known[key] = found
        return found

    def _ask_transformers(self, length: int | None) -> tuple[Tensor, float]:
        config = PretrainedConfig()
        config.head_dim = config.hidden_size = self.head_dim
        config.num_attention_heads, config.max_position_embeddings = 1, self.trained_length
        config.rope_parameters = dict(self.settings)
        try:
            with torch.device("cpu"):  # also while a model is being built on the meta device
                return ROPE_INIT_FUNCTIONS[self.rope_type](config, seq_len=length)
        except KeyError as error:
            raise ValueError(f"RoPE type {self.rope_type!r} needs the setting {error}") from None


def check_positions(position_ids: Tensor, batch: int, length: int) -> None:
    shape = tuple(position_ids.shape)
    if shape != (batch, length) and shape != (1, length) and shape != (length,):
        raise ValueError(
            f"position_ids has shape {shape}; expected (batch or 1, length) = ({batch}, {length})"
        )
