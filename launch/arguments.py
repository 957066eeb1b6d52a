"""The flags of each subcommand. This file does not import torch, so `--help` answers at once."""

import argparse
import math
import re
from argparse import ArgumentParser
from collections.abc import Callable
from typing import NoReturn

from .shapes import SHAPES

DTYPES = ("float32", "bfloat16", "float16")
_DTYPE_BY_DEVICE = "float32 on CPU, the checkpoint's on GPU"


class _Parser(ArgumentParser):
    """A parser that reports a mistake in one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def build_parser() -> ArgumentParser:
    parser = _Parser(
        prog="tp-attention",
        description="Tensor-parallel attention for any head count and rank count.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    flags_by_command = {
        "generate": _generate,
        "data": _data,
        "train": _train,
        "export": _export,
        "plan": _plan,
        "verify": _verify,
        "bench": _bench,
    }
    for name, add_flags in flags_by_command.items():
        summary = _SUMMARIES[name]
        add_flags(commands.add_parser(name, help=summary, description=summary))
    return parser


_SUMMARIES = {
    "generate": "Continue a prompt, or each in a file.",
    "data": "Count a run's packed data, and show which tokens are learned.",
    "train": "Train from a YAML file.",
    "export": "Turn the last checkpoint of a stopped run into a transformers folder.",
    "plan": "Show what each rank would hold and send. Needs no GPU and no weights.",
    "verify": "Compare with the unsharded model, and show which fast routes this machine takes.",
    "bench": (
        "Time decode, prefill and a training step on random weights, against the hardware's floor."
    ),
}


def _generate(parser: ArgumentParser) -> None:
    _add_layout(parser)
    _add_json(parser)
    _add_device(parser)
    add = parser.add_argument
    add("--model", required=True, help="a hub name or a folder")
    add("--prompt")
    add("--image", action="append", metavar="FILE", help="shown before the prompt; may be repeated")
    add("--prompt-file", help="UTF-8 text; - is stdin")
    add("--prompts", metavar="FILE", help='JSON Lines, each with "prompt" or "messages"')
    add(
        "--output",
        metavar="FILE",
        help="for --prompts (default: stdout); the same command goes on where it stopped",
    )
    add(
        "--dp",
        type=_count,
        help="replicas that share --prompts (default: 1, or the rest of a launcher's ranks)",
    )
    add("--n", type=_count, default=1, help="completions of each of --prompts")
    add("--system", help="the system message")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--max-new-tokens", type=_count, default=128, help="default: 128")

    as_shipped = "default: as in the model's generation_config"
    add("--temperature", type=_temperature, default=0.0, help="0 is greedy")
    add("--top-p", type=_probability, help=as_shipped)
    add("--top-k", type=_count_or_zero, help=f"0 is all; {as_shipped}")
    add("--repetition-penalty", type=_penalty, help=as_shipped)
    add("--seed", type=_seed)

    _add_dtypes(parser, _DTYPE_BY_DEVICE)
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


def _data(parser: ArgumentParser) -> None:
    _add_json(parser)
    _add_settings(parser)
    parser.add_argument("--rows", type=_count_or_zero, default=2, help="to show (default: 2)")


def _train(parser: ArgumentParser) -> None:
    _add_layout(parser)
    _add_json(parser)
    _add_device(parser)
    _add_settings(parser)
    parser.add_argument(
        "--dp", type=_count, help="replicas (default: the rest of a launcher's ranks, or 1)"
    )


def _export(parser: ArgumentParser) -> None:
    _add_json(parser)
    add = parser.add_argument
    add("run", help="the output folder of `train`")
    add("output", help="a new or empty folder")
    add(
        "--config",
        nargs="+",
        metavar="ARG",
        help="train's YAML file and key=value (default: as the run recorded)",
    )


def _plan(parser: ArgumentParser) -> None:
    _add_layout(parser)
    _add_json(parser)
    add = parser.add_argument
    add("--model", help="a hub name, a folder or a config.json")
    add("--shape", choices=SHAPES)
    add("--heads", type=_count)
    add("--kv-heads", type=_count)
    add("--head-dim", type=_count)
    add("--layers", type=_count)
    add("--hidden-size", type=_count)
    add("--mlp-size", type=_count)
    add("--vocab-size", type=_count)
    add(
        "--train",
        nargs="*",
        metavar="ARG",
        help="plan training: optionally train's YAML file, and any key=value",
    )
    add("--dp", type=_count, help="replicas, for --train")
    add("--context", type=_count, help="tokens per row (default: the model's trained length)")
    add("--batch", type=_count, help="rows at a time (default: 1)")
    add("--gpu-memory", type=_size, default="80GiB", help="default: 80GiB")
    _add_dtypes(parser, "the checkpoint's, or bfloat16")


def _verify(parser: ArgumentParser) -> None:
    _add_layout(parser)
    _add_json(parser)
    _add_device(parser)
    parser.add_argument("--model", help="default: a small random one")
    _add_dtypes(parser, _DTYPE_BY_DEVICE)


def _bench(parser: ArgumentParser) -> None:
    _add_layout(parser, has_cp=False)
    _add_json(parser)
    _add_device(parser)
    add = parser.add_argument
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
    by_device = "(default: 4096 on GPU, 512 on CPU)"
    add("--context", type=_count, nargs="+", help=f"tokens before decode starts {by_device}")
    add("--tokens", type=_count, help=f"per row, for prefill and training {by_device}")
    add("--batch", type=_count, default=1)
    add("--repeats", type=_count, default=5)
    add(
        "--shard-of",
        type=_count,
        metavar="N",
        help="time one rank's share of N on one device, without communication",
    )
    _add_dtypes(parser, "float32 on CPU, bfloat16 on GPU")


# Flags that several subcommands have.


def _add_layout(parser: ArgumentParser, has_cp: bool = True) -> None:
    parser.add_argument(
        "--tp", type=_count, help="ranks that share the model (default: all of a launcher's, or 1)"
    )
    if has_cp:
        parser.add_argument(
            "--cp",
            type=_count,
            help="TP groups that share the tokens of each sequence (default: 1)",
        )


def _add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=600,
        help="seconds that a collective may wait (default: 600)",
    )


def _add_dtypes(parser: ArgumentParser, default: str) -> None:
    parser.add_argument("--dtype", choices=DTYPES, help=f"default: {default}")
    parser.add_argument(
        "--kv-dtype",
        choices=(*DTYPES, "fp8", "float8_e4m3fn"),
        help="of the cache (default: --dtype)",
    )


def _add_settings(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", help="a file, or the name of a shipped one such as smollm2-135m.yaml"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")


# The types of the flags' values.


def _number(kind: type, rule: str, is_valid: Callable[[float], bool]) -> Callable[[str], float]:
    """Make an argparse type for the numbers of this `kind` that obey a rule, given in words."""

    def parse(text: str) -> float:
        refusal = argparse.ArgumentTypeError(f"{text!r} is not {rule}")
        try:
            value = kind(text)
        except ValueError:
            raise refusal from None
        if not is_valid(value):
            raise refusal
        return value

    return parse


_count = _number(int, "a whole number from 1 to 10^15", lambda x: 1 <= x <= 10**15)
_count_or_zero = _number(int, "a whole number from 0 up", lambda x: x >= 0)
_seed = _number(int, "a whole number from 0 up", lambda x: 0 <= x < 2**63)
_seconds = _number(float, "a positive number", lambda x: 0 < x < math.inf)
_temperature = _number(float, "0, or from 1e-20 up", lambda x: x == 0 or 1e-20 <= x < math.inf)
_probability = _number(float, "above 0 and at most 1", lambda x: 0 < x <= 1)
_penalty = _number(float, "above 0", lambda x: 0 < x < math.inf)


def _size(text: str) -> int:
    """Return the bytes of a size such as 80GiB or 24GB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])(i?)b?", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is no size like 80GiB or 24GB")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    power = 1 + "kmgt".index(prefix)
    return int(float(number) * base**power)


def _rope_scaling(text: str) -> tuple[str, float | None]:
    """Return the kind of scaling, and its factor if one is given."""
    match = re.fullmatch(r"(yarn|linear)(?::([1-9]\d*(?:\.\d+)?))?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not yarn or linear, with an optional factor as in yarn:4"
        )
    kind, factor = match.groups()
    if factor is None:
        return kind, None
    return kind, float(factor)
