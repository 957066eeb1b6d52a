"""What the short runs of all TRL trainers have in common."""

import torch

SHORT_RUN = {
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-3,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
}


def history_of(trainer):
    logs = [row for row in trainer.state.log_history if "grad_norm" in row]
    keys = [key for key in logs[0] if key != "step_time"]
    return {key: torch.tensor([float(row[key]) for row in logs if key in row]) for key in keys}
