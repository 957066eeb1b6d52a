"""TRL's trainers for a sharded model, with TRL's own arguments and losses."""

from ..optional import require

# First, so that a user without any extra is told of TRL's, which brings the others.
require("trl")

from .grpo import GRPOTrainer  # noqa: E402
from .supervised import DPOTrainer, RewardTrainer, SFTTrainer  # noqa: E402

__all__ = ["DPOTrainer", "GRPOTrainer", "RewardTrainer", "SFTTrainer"]
