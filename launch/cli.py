"""The command's entry point. Nothing heavy is imported until the arguments are known to be good."""

import argparse
import os
import re
import sys
import time
from importlib import import_module
from typing import NoReturn

from .arguments import build_parser

# The deepspeed launcher puts this flag first. The rank is in the environment too.
_LOCAL_RANK_FLAG = re.compile(r"--local[_-]rank=\d+")


def parse(argv: list[str]) -> argparse.Namespace:
    """Parse the arguments, among which `key=value` pairs may also stand after a flag."""
    parser = build_parser()
    argv = [arg for arg in argv if not _LOCAL_RANK_FLAG.fullmatch(arg)]
    args, rest = parser.parse_known_args(argv)

    pairs = getattr(args, "overrides", None)
    if args.command == "plan":
        pairs = args.train
    has_unknown_flag = any(arg.startswith("-") for arg in rest)
    if pairs is not None and not has_unknown_flag:
        pairs.extend(rest)
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return args


def main(argv: list[str] | None = None) -> NoReturn:
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        _run(args)
    except KeyboardInterrupt:
        sys.exit(130)


def _run(args: argparse.Namespace) -> NoReturn:
    """Run the subcommand and exit. An error that explains itself gets one line."""
    from .ranks import EXPLAINED, describe, quieten_libraries

    quieten_libraries()
    try:
        command = import_module(f".commands.{args.command}", __package__)
        sys.exit(command.run(args))
    except EXPLAINED as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # the launcher ends this rank once the first has said the same
        sys.exit(f"tp-attention: {describe(error)}")
