"""A whole GRPO step on two cores: two ranks of ours against TRL's, in one process and in two.

Each contender runs in processes of its own, and they take turns.
"""

import argparse
import json
import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import tp_attention as tpa
from benchmarks.common import on_cpu_ranks
from tp_attention.tables import table

OURS = "tp-attention, tp 2"
ONE_PROCESS = "TRL, one process"
TWO_PROCESSES = "TRL, two processes"
LAYOUTS = {OURS: (2, 1), ONE_PROCESS: (1, 1), TWO_PROCESSES: (1, 2)}  # tp and dp
SAMPLES = 8
PROMPTS_IN_STEP = 2
TRLS_MICRO_BATCH = 4  # with more rows, its two processes outgrow 23 GB


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=2, help="that are timed, after one more")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args(argv)

    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(args.rounds):
            for name, (tp, dp) in LAYOUTS.items():
                status = on_cpu_ranks(tp, dp, train, name, folder, args)
                if status:
                    return status
                results[name].append(json.loads(Path(folder, "result.json").read_text()))

    def seconds(name: str) -> list[float]:
        return [each for result in results[name] for each in result["seconds"]]

    rows = [["trainer", "step, s", "range", "over ours", "answer, tokens", "peak of all, GB"]]
    for name, runs in results.items():
        median = statistics.median(seconds(name))
        rows.append(
            [
                name,
                f"{median:.1f}",
                f"{min(seconds(name)):.1f}-{max(seconds(name)):.1f}",
                f"{median / statistics.median(seconds(OURS)):.2f}x",
                f"{statistics.mean(run['answer'] for run in runs):.0f}",
                f"{max(run['peak'] for run in runs) / 1e9:.1f}",
            ]
        )
    print(table(rows))
    return 0


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(time.perf_counter())


def train(mesh: tpa.Mesh, name: str, folder: str, args: argparse.Namespace) -> None:
    import trl

    from tp_attention.trl.grpo import LARGEST_DIFFERENCE, GRPOTrainer

    rows = SAMPLES * PROMPTS_IN_STEP // mesh.dp_size
    if name == OURS:
        trainer_class = GRPOTrainer
        model = tpa.from_pretrained(args.model, mesh, torch.float32)
        micro_batch = rows
    else:
        trainer_class = trl.GRPOTrainer
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        micro_batch = TRLS_MICRO_BATCH
    config = trl.GRPOConfig(
        folder,
        max_steps=args.steps + 1,
        num_generations=SAMPLES,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=rows // micro_batch,
        max_completion_length=args.new_tokens,
        logging_steps=1,
        save_strategy="no",
        bf16=False,
        use_cpu=True,
        disable_tqdm=True,
    )
    torch.set_num_threads(2 // mesh.size)
    clock = Clock()
    trainer = trainer_class(model, vowels, config, train_dataset=prompts(args), callbacks=[clock])
    with redirect_stdout(sys.stderr):
        trainer.train()

    logs = [row for row in trainer.state.log_history if "grad_norm" in row]
    if name == OURS and not max(row[LARGEST_DIFFERENCE] for row in logs) < 1e-3:
        raise ValueError("the sampler's log-probabilities are not the trainer's")
    own_peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = {
        "seconds": [end - start for start, end in pairwise(clock.step_ends)],
        "answer": statistics.mean(row["completions/mean_length"] for row in logs[1:]),
        "peak": sum(mesh.world.gather_objects(own_peak)),
    }
    if mesh.rank == 0:
        Path(folder, "result.json").write_text(json.dumps(result))


def prompts(args: argparse.Namespace) -> Any:
    """Return passages of Python's manual, which have nothing in common."""
    import datasets

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    count = PROMPTS_IN_STEP * (args.steps + 1)
    text = " ".join(" ".join(topics.values()).split())[: 8 * count * args.prompt_tokens]
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    passages = ids.split(args.prompt_tokens)[:count]
    return datasets.Dataset.from_dict({"prompt": [tokenizer.decode(each) for each in passages]})


def vowels(completions: list[str], **_: object) -> list[float]:
    return [sum(map(text.count, "aeiou")) / (1 + len(text)) for text in completions]
