"""The command's arguments. Nothing heavy is imported until they are known to be good."""

import argparse
import math
import os
import re
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import NoReturn

from .shapes import SHAPES

DTYPES = ("float32", "bfloat16", "float16")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _number(kind: type, rule: str, holds: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if holds(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {rule}")

    return parse


count = _number(int, "a whole number from 1 to 10^15", lambda value: 1 <= value <= 10**15)


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])(i?)b?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is no size like 80GiB or 24GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (1 + "kmgt".index(match[2])))


def _rope_scaling(text: str) -> tuple[str, float | None]:
    if not (match := re.fullmatch(r"(yarn|linear)(?::([1-9]\d*(?:\.\d+)?))?", text.lower())):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not yarn or linear, with an optional factor as in yarn:4"
        )
    return match[1], float(match[2]) if match[2] else None


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tp-attention",
        description="Tensor-parallel attention for any head count and rank count.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, has_ranks: bool = True) -> Callable[..., argparse.Action]:
        add = commands.add_parser(name, help=summary, description=summary).add_argument
        if name not in ("export", "data"):
            add(
                "--tp",
                type=count,
                help="ranks that share the model (default: all of a launcher's, or 1)",
            )
        if name in ("generate", "train", "plan", "verify"):
            add(
                "--cp",
                type=count,
                help="TP groups that share the tokens of each sequence (default: 1)",
            )
        add("--json", action="store_true", help="print the result as JSON")
        if has_ranks:
            add("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
            seconds = _number(float, "a positive number", lambda value: 0 < value < math.inf)
            add(
                "--timeout",
                type=seconds,
                default=600,
                help="seconds that a collective may wait (default: 600)",
            )
        return add

    def add_dtypes(add: Callable[..., argparse.Action], default: str) -> None:
        add("--dtype", choices=DTYPES, help=f"default: {default}")
        add(
            "--kv-dtype",
            choices=(*DTYPES, "fp8", "float8_e4m3fn"),
            help="of the cache (default: --dtype)",
        )

    add = command("generate", "Continue a prompt, or each in a file.")
    add("--model", required=True, help="a hub name or a folder")
    add("--prompt")
    add("--prompt-file", help="UTF-8 text; - is stdin")
    add("--prompts", metavar="FILE", help='JSON Lines, each with "prompt" or "messages"')
    add(
        "--output",
        metavar="FILE",
        help="for --prompts (default: stdout); the same command goes on where it stopped",
    )
    add(
        "--dp",
        type=count,
        help="replicas that share --prompts (default: 1, or the rest of a launcher's ranks)",
    )
    add("--n", type=count, default=1, help="completions of each of --prompts")
    add("--system", help="the system message")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--max-new-tokens", type=count, default=128, help="default: 128")
    temperature = _number(
        float, "0, or from 1e-20 up", lambda value: value == 0 or 1e-20 <= value < math.inf
    )
    add("--temperature", type=temperature, default=0.0, help="0 is greedy")
    as_shipped = "default: as in the model's generation_config"
    add(
        "--top-p",
        type=_number(float, "above 0 and at most 1", lambda p: 0 < p <= 1),
        help=as_shipped,
    )
    add(
        "--top-k",
        type=_number(int, "a whole number from 0 up", lambda k: k >= 0),
        help=f"0 is all; {as_shipped}",
    )
    add(
        "--repetition-penalty",
        type=_number(float, "above 0", lambda x: 0 < x < math.inf),
        help=as_shipped,
    )
    add("--seed", type=_number(int, "a whole number from 0 up", lambda seed: 0 <= seed < 2**63))
    add_dtypes(add, "float32 on CPU, the checkpoint's on GPU")
    add("--raw", action="store_true", help="no chat template")
    add("--adapter", help="a LoRA adapter, by hub name or folder")
    add(
        "--rope-scaling",
        type=_rope_scaling,
        metavar="yarn|linear[:FACTOR]",
        help="the factor defaults to what fits",
    )
    add("--save-cache", metavar="FILE", help="keep the prompt's cache, to ask more about it later")
    add(
        "--load-cache",
        metavar="FILE",
        help="put that file's text before the prompt, without reading it again",
    )

    def add_settings(add: Callable[..., argparse.Action]) -> None:
        add("config", help="a file, or the name of a shipped one such as smollm2-135m.yaml")
        add("overrides", nargs="*", metavar="key=value")

    add = command(
        "data", "Count a run's packed data, and show which tokens are learned.", has_ranks=False
    )
    add_settings(add)
    add(
        "--rows",
        type=_number(int, "a whole number from 0 up", lambda n: n >= 0),
        default=2,
        help="to show (default: 2)",
    )

    add = command("train", "Train from a YAML file.")
    add_settings(add)
    add("--dp", type=count, help="replicas (default: the rest of a launcher's ranks, or 1)")

    add = command(
        "export",
        "Turn the last checkpoint of a stopped run into a transformers folder.",
        has_ranks=False,
    )
    add("run", help="the output folder of `train`")
    add("output", help="a new or empty folder")
    add(
        "--config",
        nargs="+",
        metavar="ARG",
        help="train's YAML file and key=value (default: as the run recorded)",
    )

    add = command(
        "plan",
        "Show what each rank would hold and send. Needs no GPU and no weights.",
        has_ranks=False,
    )
    add("--model", help="a hub name, a folder or a config.json")
    add("--shape", choices=SHAPES)
    for flag in (
        "heads",
        "kv-heads",
        "head-dim",
        "layers",
        "hidden-size",
        "mlp-size",
        "vocab-size",
    ):
        add(f"--{flag}", type=count)
    add(
        "--train",
        nargs="*",
        metavar="ARG",
        help="plan training: optionally train's YAML file, and any key=value",
    )
    add("--dp", type=count, help="replicas, for --train")
    add("--context", type=count, help="tokens per row (default: the model's trained length)")
    add("--batch", type=count, help="rows at a time (default: 1)")
    add("--gpu-memory", type=_size, default="80GiB", help="default: 80GiB")
    add_dtypes(add, "the checkpoint's, or bfloat16")

    add = command(
        "verify", "Compare with the unsharded model, and show which fast routes this machine takes."
    )
    add("--model", help="default: a small random one")
    add_dtypes(add, "float32 on CPU, the checkpoint's on GPU")

    add = command(
        "bench",
        "Time decode, prefill and a training step on random weights, against the hardware's floor.",
    )
    add("--model", help="a hub name, a folder or a config.json")
    add("--shape", choices=SHAPES, help="default: llama-3-8b on GPU, smollm2-135m on CPU")
    works = ["decode", "prefill", "train", "transports", "scaling"]
    add(
        "--work",
        nargs="+",
        choices=works,
        default=works,
        help="default: all; the last two need several ranks",
    )
    add(
        "--context",
        type=count,
        nargs="+",
        help="tokens before decode starts (default: 4096 on GPU, 512 on CPU)",
    )
    add(
        "--tokens",
        type=count,
        help="per row, for prefill and training (default: 4096 on GPU, 512 on CPU)",
    )
    add("--batch", type=count, default=1)
    add("--repeats", type=count, default=5)
    add(
        "--shard-of",
        type=count,
        metavar="N",
        help="time one rank's share of N on one device, without communication",
    )
    add_dtypes(add, "float32 on CPU, bfloat16 on GPU")
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    parser = build_parser()
    # The deepspeed launcher puts this first; the rank is in the environment too.
    args, rest = parser.parse_known_args(
        [arg for arg in argv if not re.fullmatch(r"--local[_-]rank=\d+", arg)]
    )
    pairs = getattr(args, "train" if args.command == "plan" else "overrides", None)
    if pairs is not None and not any(arg.startswith("-") for arg in rest):
        pairs += rest  # those after a flag
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return args


def main(argv: list[str] | None = None) -> NoReturn:
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        from .ranks import EXPLAINED, describe, quieten_libraries

        quieten_libraries()
        try:
            sys.exit(import_module(f".commands.{args.command}", __package__).run(args))
        except EXPLAINED as error:
            if os.environ.get("LOCAL_RANK", "0") != "0":
                time.sleep(3)  # the launcher ends this rank once the first has said the same
            sys.exit(f"tp-attention: {describe(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
