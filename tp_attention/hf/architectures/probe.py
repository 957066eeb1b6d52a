"""Admit an architecture by proof: a miniature of it must compute the same sharded as with its own code."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from ...attention.batch import BATCH
from ...inference.sharded_cache import ShardedCache, attentions_of
from ...parallel.communication.group import CollectiveError
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.sequence import gather_sequence
from ...parallel.saving.whole import shares_of
from ...parallel.sharding.heads import plan_heads
from ...parallel.sharding.inventory import by_stored_name, entries
from ..compat import CACHE
from ..model import check_model, shard_model
from ..modules.structure import has_patched_code
from ..running.logprobs import token_logprobs
from .families import is_listed, unsupported
from .layout import heads_of
from .miniature import WINDOW, miniature

TOLERANCE = 3e-4  # of a tensor's norm, in float32
_LENGTH, _PADDING = 2 * WINDOW + 3, 2
Results = dict[str, Tensor]


def prove_architecture(model: PreTrainedModel, mesh: Mesh, sequence_parallel: bool) -> None:
    """Raise a ValueError on every rank unless the architecture of `model` shards exactly. Every rank must call it."""
    if is_listed(model.config) and not any(mesh.cp_tp.gather_objects(has_patched_code(model))):
        return
    check_model(model)
    plan_heads(*heads_of(model.config), mesh.tp_size)
    kind = type(model if hasattr(model, "lm_head") else model.base_model)
    mesh = Mesh() if mesh.cp_tp.is_local else mesh
    for seed in range(2):  # rounding can tip a router's choice, but not twice
        with _apart(seed):
            failure = _first_failure(kind, model.config, mesh, sequence_parallel)
        if not isinstance(failure, _Mismatch):
            break
    if failure:
        patched = (
            "its code in transformers has been patched, and " if has_patched_code(model) else ""
        )
        raise unsupported(model.config, patched + failure)


class _Mismatch(str):
    pass


def _first_failure(
    kind: type[PreTrainedModel], config: PretrainedConfig, mesh: Mesh, split: bool
) -> str | None:
    far, failure = 2 * _longest(config.to_dict()), None

    def sharded(mesh: Mesh) -> tuple[nn.Module, Results]:
        shard_model(ours := copy.deepcopy(theirs), mesh, split)
        return ours, _exercise(ours, far, mesh)

    try:
        theirs = miniature(kind, config, mesh.tp_size)
        if (
            mesh.cp_tp.size > 1
        ):  # first without communication, where an error on one rank leaves no other waiting
            sharded(Mesh(mesh.tp_size, rank=mesh.cp_tp.rank, cp_size=mesh.cp_size))
        expected = _exercise(theirs, far, None)
        found = sharded(mesh) if mesh.cp_tp.size == 1 else None
    except CollectiveError:
        raise
    except Exception as error:  # the model's code can raise anything
        failure = (
            getattr(error, "reason", str(error))
            if isinstance(error, ValueError)
            else f"a probe of it fails with {error!r}"
        )
    if failure := next(filter(None, mesh.cp_tp.gather_objects(failure)), None):
        return failure

    ours, results = found or sharded(mesh)
    errors = {
        name: _error(results.get(name), x) for name, x in expected.items()
    } | _gradient_errors(ours, theirs)
    ranks = mesh.cp_tp.gather_objects(errors)
    for name in errors:
        if wrong := [each[name] for each in ranks if not each[name] <= TOLERANCE]:
            return _Mismatch(f"{name} differs from the model's own by {wrong[0]:.1e} of its size")
    return None


def _exercise(model: Any, far: int, mesh: Mesh | None) -> Results:
    """Forward and backward, then a prompt in two chunks and a step. Half of the positions are `far`."""
    ids = torch.randint(
        1, model.config.vocab_size, (2, _LENGTH), generator=torch.Generator().manual_seed(0)
    )
    columns, is_model = torch.arange(_LENGTH), hasattr(model, "lm_head")
    mask, positions = (
        columns >= torch.tensor([[0], [_PADDING]]),
        (columns + far * (columns > WINDOW)).repeat(2, 1),
    )
    results: Results = {}

    def note(name: str, tokens: slice, _: nn.Module, __: object, kwargs: dict, out: Tensor) -> None:
        out, batch = out.detach(), kwargs.get(BATCH)
        if mesh and batch and attentions_of(model)[0].sequence_parallel:
            out = gather_sequence(out, mesh, batch.length)
        results[name] = (batch.context_split.gather(out) if batch and batch.context_split else out)[
            mask[:, tokens]
        ]

    def run(occasion: str, tokens: slice, **options: object) -> Any:
        with ExitStack() as hooks:
            for index, layer in enumerate(model.base_model.layers):
                name = f"the output of layer {index} ({type(layer).__name__}) {occasion}"
                hooks.enter_context(
                    layer.register_forward_hook(partial(note, name, tokens), with_kwargs=True)
                )
            inputs = {
                "attention_mask": mask[:, : tokens.stop].long(),
                "position_ids": positions[:, tokens],
            }
            out = model(input_ids=ids[:, tokens], **inputs, **options)
        results[f"the output {occasion}"] = (out.logits if is_model else out[0])[mask[:, tokens]]
        return out

    routing = (
        {"output_router_logits": True} if hasattr(model.config, "output_router_logits") else {}
    )
    labels = {"labels": ids.where(mask.cumsum(1) > 1, -100)} if is_model else {}
    out = run("in a forward pass", slice(0, _LENGTH), use_cache=False, **labels, **routing)
    loss = out.loss if is_model else out[0][mask].sin().mean()
    if torch.is_tensor(balance := out.get("aux_loss")):
        results["the balancing loss"], loss = balance, loss + balance
    results["the loss"] = loss
    loss.backward()
    with torch.no_grad():
        if is_model:
            inputs: dict[str, Any] = {"attention_mask": mask.long(), "position_ids": positions}
            own = out.logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
            results["the log-probabilities"] = (
                token_logprobs(model, ids, **inputs) if mesh else own
            )[mask[:, :-1]]
        cache = ShardedCache(model, _LENGTH, 2) if mesh else None
        for name, edges in zip(
            ("prompt", "chunk", "step"),
            pairwise([0, WINDOW + 2, _LENGTH - 1, _LENGTH]),
            strict=True,
        ):
            options = {CACHE: cache, "use_cache": True} | dict.fromkeys(routing, False)
            cache = run(f"for a {name} with a cache", slice(*edges), **options).get(CACHE)
    return results


def _gradient_errors(ours: nn.Module, theirs: nn.Module) -> dict[str, float]:
    """Of this rank's shares. One that is zero in theory is all rounding, so it is measured against the others."""
    wholes = {name: each.grad for name, each in theirs.named_parameters() if each.grad is not None}
    floor, errors = 0.01 * max(float(each.square().mean().sqrt()) for each in wholes.values()), {}
    for name, parts in by_stored_name(entries(ours, buffers=False, ties=False)).items():
        for part, share in shares_of(parts, wholes[name]) if name in wholes else ():
            errors[f"the gradient of {part.name}"] = _error(
                part.tensor.grad, share, floor * share.numel() ** 0.5
            )
    return dict(reversed(errors.items()))  # a wrong one spoils those before it


def _error(actual: Tensor | None, expected: Tensor, floor: float = 1e-30) -> float:
    if actual is None or actual.shape != expected.shape:
        return 1.0
    return float((actual - expected).detach().norm() / expected.detach().norm().clamp(min=floor))


def _longest(settings: dict) -> int:
    """No length in a config exceeds its largest whole number. Beyond 2**22, float32 would blur positions."""
    numbers = [
        _longest(x) if isinstance(x, dict) else x
        for x in settings.values()
        if isinstance(x, dict | int)
    ]
    return min(max(numbers, default=0), 1 << 22)


@contextmanager
def _apart(seed: int) -> Iterator[None]:
    """From the caller's modes, random numbers and warnings."""
    modes = (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    )
    with ExitStack() as stack:
        for mode in (*modes, torch.random.fork_rng([]), warnings.catch_warnings(action="ignore")):
            stack.enter_context(mode)
        torch.default_generator.manual_seed(seed)
        yield
