"""Refuse the options and base classes with which `tpa.Trainer` would compute something wrong."""

from transformers import TrainingArguments

_UNSUPPORTED = (
    "parallelism_config",
    "push_to_hub",
    "use_liger_kernel",
    "eval_use_gather_object",
    "auto_find_batch_size",
    "save_on_each_node",
)


def refuse_options(args: TrainingArguments) -> None:
    """Raise a ValueError that names the first option which is set and not supported."""
    if getattr(args, "fsdp", None):
        raise ValueError(
            "tpa.Trainer does not support fsdp; use deepspeed=, or `tp-attention train`"
        )
    options = {name: getattr(args, name, None) for name in _UNSUPPORTED}
    options["accelerator_config.dispatch_batches"] = args.accelerator_config.dispatch_batches
    rebalances = args.train_sampling_strategy == "batch_rebalance"
    options["train_sampling_strategy='batch_rebalance'"] = rebalances
    if args.deepspeed and args.save_only_model:
        name = "load_best_model_at_end with save_only_model under DeepSpeed"
        options[name] = args.load_best_model_at_end
    for name, is_set in options.items():
        if is_set:
            raise ValueError(f"tpa.Trainer does not support {name}")


def refuse_trl_trainers(trainer_class: type) -> None:
    """Raise a TypeError if the class derives from one of TRL's other than by way of ours."""
    adapted: set[type] = set()
    for base in trainer_class.__mro__:
        if base.__module__.startswith("tp_attention.trl."):
            adapted.update(base.__mro__)
    for base in trainer_class.__mro__:
        is_trls = base.__module__.partition(".")[0] == "trl"
        if is_trls and base not in adapted:
            raise TypeError(
                f"TRL's {base.__name__} would take this rank's share of lm_head for the whole "
                "vocabulary, and each rank for a replica; use tp_attention.trl's SFTTrainer, "
                "DPOTrainer, GRPOTrainer or RewardTrainer, or write your loss with "
                "tpa.token_logprobs"
            )
