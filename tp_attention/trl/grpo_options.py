"""Count `GRPOConfig`'s batches by replica, and refuse the options that we cannot honour."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import trl
from torch import nn

from ..inference.generation_config import APPLIED
from ..parallel.communication.mesh import Mesh
from ..parallel.sharding.model_state import state_of
from ..zero.config import read_config, setting

_SAMPLES_ITSELF = "it samples through an Engine, on the weights that it trains"
_ONE_TURN = "it samples one turn of text for each prompt"
_NO_ENTROPY_GRADIENT = "the entropy over a sharded vocabulary has no gradient"
_REFUSED = {
    "use_vllm": _SAMPLES_ITSELF,
    "use_transformers_continuous_batching": _SAMPLES_ITSELF,
    "cache_implementation": _SAMPLES_ITSELF,
    "vllm_structured_outputs_regex": _SAMPLES_ITSELF,
    "rollout_func": _SAMPLES_ITSELF,
    "tools": _ONE_TURN,
    "environment_factory": _ONE_TURN,
    "entropy_coef": _NO_ENTROPY_GRADIENT,
    "use_adaptive_entropy": _NO_ENTROPY_GRADIENT,
    "cast_lm_head_to_fp32": "load the whole model in float32",
    "quantization_config": "a sharded model is not quantized",
}
_GIVEN_BATCH_SIZE = "_given_generation_batch_size"


def refuse_options(model: nn.Module, args: trl.GRPOConfig, arguments: Mapping[str, Any]) -> None:
    """Raise a ValueError that names the first option, or argument of the trainer, that we lack."""
    options = vars(args) | dict(arguments)
    for name, reason in _REFUSED.items():
        if options.get(name):
            raise ValueError(f"tp_attention's GRPOTrainer does not support {name}: {reason}")
    for name in args.generation_kwargs or ():
        if name not in APPLIED:
            raise ValueError(
                f"tp_attention's GRPOTrainer does not support {name} in generation_kwargs; "
                f"its sampler takes {', '.join(APPLIED)}"
            )
    if not args.temperature > 0:
        raise ValueError(f"GRPO needs a temperature above 0, got {args.temperature}")
    if args.max_completion_length is None:
        raise ValueError("tp_attention's GRPOTrainer needs a max_completion_length")

    stage = setting(read_config(args.deepspeed), "zero_optimization.stage") if args.deepspeed else 0
    if stage == 3 or state_of(model).is_fully_sharded:
        raise ValueError(
            "tp_attention's GRPOTrainer does not support ZeRO-3 or FSDP2, since each replica "
            "samples from weights of its own; use ZeRO stage 1 or 2, or more ranks for tp"
        )


def count_by_replica(args: trl.GRPOConfig, mesh: Mesh) -> None:
    """Work out the size of a round again. `GRPOConfig` has taken each rank for a replica."""
    rows_at_once = args.per_device_train_batch_size * mesh.dp_size
    if not hasattr(args, _GIVEN_BATCH_SIZE):
        _warn_if_unclear(args, mesh)
    given = getattr(args, _GIVEN_BATCH_SIZE, None)
    if given is not None:
        args.steps_per_generation = given // rows_at_once
    args.generation_batch_size = rows_at_once * args.steps_per_generation

    if args.generation_batch_size % args.num_generations:
        raise ValueError(
            f"a round has {args.per_device_train_batch_size} × {mesh.dp_size} × "
            f"{args.steps_per_generation} completions (per_device_train_batch_size × replicas × "
            f"steps_per_generation), which num_generations={args.num_generations} does not divide"
        )


def check_evaluation_batch(args: trl.GRPOConfig, mesh: Mesh) -> None:
    group_size = args.num_generations_eval or args.num_generations
    if args.per_device_eval_batch_size * mesh.dp_size % group_size:
        raise ValueError(
            f"evaluation takes {args.per_device_eval_batch_size} × {mesh.dp_size} completions at "
            f"once (per_device_eval_batch_size × replicas), which groups of {group_size} do not "
            "divide"
        )


def _warn_if_unclear(args: trl.GRPOConfig, mesh: Mesh) -> None:
    is_default = args.steps_per_generation == args.gradient_accumulation_steps
    if mesh.cp_tp.size > 1 and not is_default:
        warnings.warn(
            "this GRPOConfig was made before tp_attention.trl was imported, so it is not known "
            f"whether you set generation_batch_size; steps_per_generation stays at "
            f"{args.steps_per_generation}",
            stacklevel=4,
        )


def _remember_given_batch_size() -> None:
    """Have each `GRPOConfig` note whether the user has set `generation_batch_size`.

    It computes that and `steps_per_generation` from each other, with the number of ranks.
    Afterwards nothing shows which of the two was meant.
    """
    original = trl.GRPOConfig.__post_init__

    @functools.wraps(original)
    def post_init(config: trl.GRPOConfig) -> None:
        setattr(config, _GIVEN_BATCH_SIZE, config.generation_batch_size)
        original(config)

    trl.GRPOConfig.__post_init__ = post_init


_remember_given_batch_size()
