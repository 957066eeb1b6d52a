"""The training loop."""

import signal
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...parallel.mesh import Mesh
from .corpus import Corpus
from .engines import DeepSpeedEngine, TorchEngine
from .metrics import Metrics
from .settings import Settings


def train(
    model: PreTrainedModel, mesh: Mesh, settings: Settings, corpus: Corpus, held_out: Corpus | None
) -> dict[str, Any]:
    """Go on from the last checkpoint until the last step or a SIGTERM, and return the last step's metrics."""
    engine = (DeepSpeedEngine if settings.deepspeed else TorchEngine)(model.train(), mesh, settings)
    torch.manual_seed(settings.seed + 1 + mesh.dp_rank)  # dropout: alike within a TP group, and not between them
    folder = Path(settings.output, "checkpoint")
    # A run goes on only as itself. These also decide which tokens a step sees, so a step is a position in the data.
    run = {key: getattr(settings, key) for key in ("seed", "batch_size", "sequence_length")}
    run |= {"data": corpus.checksum, "model": Path(settings.model).name}
    progress = engine.load(folder) or {"step": 0, "run": run}
    for key in run:
        if progress["run"][key] != run[key]:
            raise ValueError(f"{key} differs from that of the run in {folder}; restore it, or use another output")

    terminated: list[bool] = []
    signal.signal(signal.SIGTERM, lambda *_: terminated.append(True))
    metrics = Metrics(settings, progress["step"], writes=mesh.rank == 0)
    for step in range(progress["step"], settings.steps):
        start, done = time.perf_counter(), step + 1
        rows = corpus.shuffled(step * settings.batch_size, settings.batch_size, settings.seed)
        batches = micro_batches(corpus, rows, mesh, settings, labelled(corpus, rows))
        own_loss = sum(engine.accumulate(batch, is_last=batch is batches[-1]) for batch in batches)
        norm, rate = engine.step(settings.learning_rate_at(step))
        loss, stop = add_up(mesh, float(own_loss), len(terminated))
        speed = settings.batch_size * settings.sequence_length / (time.perf_counter() - start)
        values = {"loss": loss, "grad_norm": norm, "learning_rate": rate, "tokens_per_second": speed}
        if held_out and not stop and is_due(done, settings.eval_every, settings):
            values["eval_loss"] = evaluate(engine, held_out, mesh, settings)
        metrics.log(done, **values)
        if stop or is_due(done, settings.save_every, settings):
            engine.save(folder, {"step": done, "run": run})
        if stop:
            break
    metrics.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return metrics.last or {"step": progress["step"]}


@torch.no_grad()
def evaluate(engine: DeepSpeedEngine | TorchEngine, corpus: Corpus, mesh: Mesh, settings: Settings) -> float:
    engine.model.eval()
    total, count, size = 0.0, 0, settings.micro_batch_size * mesh.dp_size
    for start in range(0, len(corpus), size):
        rows = list(range(start, min(start + size, len(corpus))))
        count += labelled(corpus, rows)
        # A replica without a row still has to take part in gathering sharded parameters.
        (batch,) = micro_batches(corpus, rows + [0] * (mesh.dp_size - len(rows)), mesh, settings, 1)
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
    return (mesh.world.all_reduce(torch.tensor(numbers, dtype=torch.float64)) / mesh.tp_size).tolist()


def is_due(step: int, every: int, settings: Settings) -> bool:
    return step == settings.steps or (every > 0 and step % every == 0)
