"""The training loop."""

import math
import signal
import time
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...hf.running.call import loss_alone
from ...parallel.communication.agreement import raise_on_all_ranks
from ...parallel.communication.mesh import Mesh
from ...parallel.sharding.model_state import access_to
from ..data_sets.corpus import Corpus
from ..ranks import say
from .engines import DeepSpeedEngine, TorchEngine
from .metrics import Metrics
from .run_folder import RunFolder
from .settings import Settings


def train(
    model: PreTrainedModel,
    mesh: Mesh,
    settings: Settings,
    corpus: Corpus,
    held_out: Corpus | None,
    progress: dict[str, Any],
) -> dict[str, Any]:
    """Go on from `progress` until the last step or a SIGTERM, and return the last step's metrics."""
    engine = (DeepSpeedEngine if settings.deepspeed else TorchEngine)(model.train(), mesh, settings)
    torch.manual_seed(
        settings.seed + 1 + mesh.dp_rank
    )  # dropout: alike within a replica, and not between them
    if progress["step"]:
        engine.load(RunFolder(settings.output).checkpoint)
        prune(mesh, settings, progress["step"])  # only now is that checkpoint known to be good

    if mesh.rank == 0:
        say(f"{corpus.summary(settings.batch_size)}; training for {settings.steps} steps")
    terminated: list[bool] = []
    signal.signal(signal.SIGTERM, lambda *_: terminated.append(True))
    metrics = Metrics(settings, progress["id"], progress["step"], mesh.world)

    def evaluate_if_due(done: int) -> None:
        if (
            held_out
            and is_due(done, settings.eval_every, settings)
            and "eval_loss" not in metrics.last
        ):
            if not math.isfinite(
                loss := evaluate(engine, held_out, mesh, settings)
            ):  # that step may be saved
                raise ValueError(
                    f"the evaluation loss at step {done} is {loss}; try a lower learning_rate"
                )
            metrics.add(eval_loss=loss)

    if progress["step"]:  # the last job may have ended between its save and its evaluation
        evaluate_if_due(progress["step"])
    for step in range(progress["step"], settings.steps):
        start, done = time.perf_counter(), step + 1
        rows = corpus.shuffled(step * settings.batch_size, settings.batch_size, settings.seed)
        batches = micro_batches(corpus, rows, mesh, settings, labelled(corpus, rows))
        own_loss = sum(engine.accumulate(batch, is_last=batch is batches[-1]) for batch in batches)
        norm, rate = engine.step(settings.learning_rate_at(step))
        loss, stop = add_up(mesh, float(own_loss), len(terminated))
        check_finite(f"the loss at step {done}", loss)
        check_finite(f"the gradient norm at step {done}", norm or 0.0)
        speed = settings.batch_size * settings.sequence_length / (time.perf_counter() - start)
        metrics.log(done, loss=loss, grad_norm=norm, learning_rate=rate, tokens_per_second=speed)
        if stop or is_due(done, settings.save_every, settings):
            save(engine, mesh, settings, progress | {"step": done})
        if stop:
            break
        evaluate_if_due(done)
    metrics.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return metrics.last


def save(
    engine: DeepSpeedEngine | TorchEngine, mesh: Mesh, settings: Settings, progress: dict[str, Any]
) -> None:
    stored = access_to(engine.model).stored
    weights = (
        stored(parameter) for parameter in engine.model.parameters() if parameter.requires_grad
    )
    (largest,) = add_up(mesh, sum(float(x.abs().max()) for x in weights if x.numel()))
    check_finite(f"a weight after step {progress['step']}", largest)
    engine.save(RunFolder(settings.output).checkpoint, progress)
    prune(mesh, settings, progress["step"])


def check_finite(name: str, value: float) -> None:
    if not math.isfinite(value):
        raise ValueError(
            f"{name} is {value}; the last checkpoint is intact: try a lower learning_rate"
        )


def prune(mesh: Mesh, settings: Settings, step: int) -> None:
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0:
            RunFolder(settings.output).prune(step, settings.keep_checkpoints)


@torch.no_grad()
def evaluate(
    engine: DeepSpeedEngine | TorchEngine, corpus: Corpus, mesh: Mesh, settings: Settings
) -> float:
    engine.model.eval()
    total, count, size = 0.0, 0, settings.micro_batch_size * mesh.dp_size
    for start in range(0, len(corpus), size):
        rows = list(range(start, min(start + size, len(corpus))))
        count += labelled(corpus, rows)
        # A replica without a row still has to take part in gathering sharded parameters.
        (batch,) = micro_batches(corpus, rows + [0] * (mesh.dp_size - len(rows)), mesh, settings, 1)
        with loss_alone():
            total += float(engine.loss(**batch)) * (mesh.dp_rank < len(rows))
    engine.model.train()
    return add_up(mesh, total)[0] / max(1, count)


def micro_batches(
    corpus: Corpus, rows: list[int], mesh: Mesh, settings: Settings, divisor: int
) -> list[dict[str, Tensor | int]]:
    """This replica's part of `rows`. Each loss is divided by the labels of all of them, so the losses add up."""
    own, size = rows[mesh.dp_rank :: mesh.dp_size], settings.micro_batch_size
    batches = (corpus.batch(own[start : start + size]) for start in range(0, len(own), size))
    shared = {"num_items_in_batch": max(1, divisor)}
    return [{name: x.to(mesh.device) for name, x in batch.items()} | shared for batch in batches]


def labelled(corpus: Corpus, rows: list[int]) -> int:
    return int((corpus.batch(rows)["labels"] != -100).sum())


def add_up(mesh: Mesh, *numbers: float) -> list[float]:
    """Sums over the replicas."""
    return (
        mesh.world.all_reduce(torch.tensor(numbers, dtype=torch.float64)) / mesh.cp_tp.size
    ).tolist()


def is_due(step: int, every: int, settings: Settings) -> bool:
    return step == settings.steps or (every > 0 and step % every == 0)
