"""The training loop."""

import math
import signal
import time
from typing import Any

import torch
from transformers import PreTrainedModel

from ...hf.running.call import loss_alone
from ...parallel.communication.agreement import raise_on_all_ranks
from ...parallel.communication.mesh import Mesh
from ...parallel.sharding.model_state import access_to
from ..data_sets.corpus import Corpus
from ..ranks import say
from .engines import IGNORED_LABEL, Batch, DeepSpeedEngine, TorchEngine
from .metrics import Metrics
from .run_folder import RunFolder
from .settings import Settings

Engine = DeepSpeedEngine | TorchEngine


def train(
    model: PreTrainedModel,
    mesh: Mesh,
    settings: Settings,
    *,
    corpus: Corpus,
    held_out: Corpus | None,
    progress: dict[str, Any],
) -> dict[str, Any]:
    """Train from `progress` on until the last step or a SIGTERM. Every rank must call it.

    Returns:
        The metrics of the last step that was taken, with its number under "step".
    """
    engine = start_engine(model, mesh, settings, progress["step"])
    if mesh.rank == 0:
        say(f"{corpus.summary(settings.batch_size)}; training for {settings.steps} steps")
    sigterms: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: sigterms.append(number))
    metrics = Metrics(settings, progress["id"], progress["step"], mesh.world)

    def evaluate_if_due(step: int) -> None:
        is_done = "eval_loss" in metrics.last
        if not held_out or is_done or not is_due(step, settings.eval_every, settings):
            return
        loss = evaluate(engine, held_out, mesh, settings)
        if not math.isfinite(loss):  # unlike in `check_finite`, this step may have been saved
            raise ValueError(
                f"the evaluation loss at step {step} is {loss}; try a lower learning_rate"
            )
        metrics.add(eval_loss=loss)

    if progress["step"]:  # the last job may have ended between its save and its evaluation
        evaluate_if_due(progress["step"])
    for steps_done in range(progress["step"], settings.steps):
        step = steps_done + 1
        start = time.perf_counter()
        rows = corpus.shuffled(steps_done * settings.batch_size, settings.batch_size, settings.seed)
        own_loss = accumulate_gradients(engine, corpus, rows, settings)
        norm, learning_rate = engine.step(settings.learning_rate_at(steps_done))

        # A SIGTERM may reach one rank only, and all must stop after the same step.
        loss, all_sigterms = sum_over_replicas(mesh, float(own_loss), len(sigterms))
        must_stop = all_sigterms > 0
        check_finite(f"the loss at step {step}", loss)
        if norm is not None:
            check_finite(f"the gradient norm at step {step}", norm)
        seconds = time.perf_counter() - start
        metrics.log(
            step,
            loss=loss,
            grad_norm=norm,
            learning_rate=learning_rate,
            tokens_per_second=settings.batch_size * settings.sequence_length / seconds,
        )

        if must_stop or is_due(step, settings.save_every, settings):
            save(engine, mesh, settings, progress | {"step": step})
        if must_stop:
            break
        evaluate_if_due(step)
    metrics.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return metrics.last


def start_engine(model: PreTrainedModel, mesh: Mesh, settings: Settings, steps_done: int) -> Engine:
    """Make the engine, and load the run's checkpoint if it has taken any steps."""
    engine_class = DeepSpeedEngine if settings.deepspeed else TorchEngine
    engine = engine_class(model.train(), mesh, settings)
    # Dropout must be alike within a replica, and differ between them.
    torch.manual_seed(settings.seed + 1 + mesh.dp_rank)
    if steps_done:
        engine.load(RunFolder(settings.output).checkpoint)
        prune(mesh, settings, steps_done)  # only now is that checkpoint known to be good
    return engine


def accumulate_gradients(
    engine: Engine, corpus: Corpus, rows: list[int], settings: Settings
) -> torch.Tensor:
    """Run this replica's part of a step's `rows` forward and backward, and return its loss."""
    # Each loss is divided by the labels of all rows, so that the losses add up to their mean.
    divisor = max(1, count_labels(corpus, rows))
    batches = micro_batches(corpus, rows, engine.mesh, settings, divisor=divisor)
    losses = [engine.accumulate(batch, is_last=batch is batches[-1]) for batch in batches]
    return sum(losses[1:], start=losses[0])


@torch.no_grad()
def evaluate(engine: Engine, corpus: Corpus, mesh: Mesh, settings: Settings) -> float:
    """Return the mean loss of all labels in `corpus`."""
    engine.model.eval()
    own_loss = 0.0
    labels = 0
    rows_at_once = settings.micro_batch_size * mesh.dp_size
    for start in range(0, len(corpus), rows_at_once):
        rows = list(range(start, min(start + rows_at_once, len(corpus))))
        labels += count_labels(corpus, rows)
        # A replica without a row still has to take part in gathering sharded parameters.
        fillers = [0] * (mesh.dp_size - len(rows))
        (batch,) = micro_batches(corpus, rows + fillers, mesh, settings, divisor=1)
        with loss_alone():
            loss = float(engine.loss(batch))
        if mesh.dp_rank < len(rows):
            own_loss += loss
    engine.model.train()
    (total_loss,) = sum_over_replicas(mesh, own_loss)
    return total_loss / max(1, labels)


def save(engine: Engine, mesh: Mesh, settings: Settings, progress: dict[str, Any]) -> None:
    """Save a checkpoint, unless a weight is no longer finite, and delete outdated ones."""
    access = access_to(engine.model)
    sum_of_maxima = 0.0  # it is finite only if every weight is
    for parameter in engine.model.parameters():
        if not parameter.requires_grad:
            continue
        weights = access.stored(parameter)
        if weights.numel():
            sum_of_maxima += float(weights.abs().max())
    (total,) = sum_over_replicas(mesh, sum_of_maxima)
    check_finite(f"a weight after step {progress['step']}", total)
    engine.save(RunFolder(settings.output).checkpoint, progress)
    prune(mesh, settings, progress["step"])


def prune(mesh: Mesh, settings: Settings, step: int) -> None:
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0:
            RunFolder(settings.output).prune(step, settings.keep_checkpoints)


def micro_batches(
    corpus: Corpus, rows: list[int], mesh: Mesh, settings: Settings, *, divisor: int
) -> list[Batch]:
    """Return this replica's part of `rows`. The model divides each summed loss by `divisor`."""
    own_rows = rows[mesh.dp_rank :: mesh.dp_size]
    batches = []
    for start in range(0, len(own_rows), settings.micro_batch_size):
        inputs = corpus.batch(own_rows[start : start + settings.micro_batch_size])
        batch: Batch = {name: tensor.to(mesh.device) for name, tensor in inputs.items()}
        batch["num_items_in_batch"] = divisor
        batches.append(batch)
    return batches


def count_labels(corpus: Corpus, rows: list[int]) -> int:
    return int((corpus.batch(rows)["labels"] != IGNORED_LABEL).sum())


def sum_over_replicas(mesh: Mesh, *numbers: float) -> list[float]:
    """Sum each number over the replicas. A replica's is the mean of its ranks'."""
    over_all_ranks = mesh.world.all_reduce(torch.tensor(numbers, dtype=torch.float64))
    return (over_all_ranks / mesh.cp_tp.size).tolist()


def check_finite(name: str, value: float) -> None:
    if not math.isfinite(value):
        raise ValueError(
            f"{name} is {value}; the last checkpoint is intact: try a lower learning_rate"
        )


def is_due(step: int, every: int, settings: Settings) -> bool:
    """Whether something that happens `every` so many steps, and after the last, follows `step`."""
    return step == settings.steps or (every > 0 and step % every == 0)
