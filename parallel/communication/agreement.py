"""Turn disagreement between ranks into an error on every rank, where it would be a hang or a wrong result."""

import time
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from .group import Group
from .mesh import Mesh

ROLL_CALL_SECONDS = 30.0  # until a warning


def fingerprint(x: Tensor) -> str:
    """Shape, dtype and a checksum: of every value, and of the order of up to 2**17 of them."""
    description = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
    if x.is_meta or not x.numel():
        return description
    words = (
        x.detach().reshape(-1).contiguous().view(torch.uint8 if x.itemsize == 1 else torch.int16)
    )
    total = sum(piece.sum() for piece in words.split(1 << 24))  # integers: exact in any order
    sample = words[:: (words.numel() >> 19) | 1].cpu().numpy().tobytes()
    return f"{description} with checksum {zlib.crc32(sample, int(total) % 2**32):08x}"


def agree(group: Group, occasion: str, facts: Mapping[str, object], advice: str = "") -> None:
    """Raise on every rank unless all have the same `facts`. Tensors are compared by fingerprint."""
    if group.is_local:
        return
    own = {
        name: fingerprint(fact) if isinstance(fact, Tensor) else repr(fact)
        for name, fact in facts.items()
    }
    first, *others = group.gather_objects({"the call": occasion} | own)
    for rank, other in zip(group.ranks[1:], others, strict=True):
        for name in first | other:
            if first.get(name) != other.get(name):
                message = (
                    f"ranks disagree on {name} in {occasion}: rank {group.ranks[0]} has {first.get(name)}, "
                    f"rank {rank} has {other.get(name)}"
                )
                raise ValueError(f"{message}. {advice}" if advice else message)


def roll_call(mesh: Mesh, group: Group, call: str) -> None:
    """Wait for all ranks to enter `call`, which people tend to put under `if rank == 0`."""
    if mesh.store is None or group.is_local:
        return
    # Counters in the store, unlike an unanswered collective, leave the group usable.
    keys = {rank: f"{call} {group.ranks} {rank}" for rank in group.ranks}
    turn = mesh.store.add(keys[mesh.rank], 1)
    start, warned = time.monotonic(), False
    rule = f"every rank must call {call}, since each holds a part"
    while True:
        dead = group.dead_ranks()  # asked first: a rank may answer and then exit
        if not (absent := [rank for rank, key in keys.items() if mesh.store.add(key, 0) < turn]):
            return
        waited, gone = time.monotonic() - start, [rank for rank in absent if rank in dead]
        if gone or waited > mesh.timeout:
            mesh.store.add(keys[mesh.rank], -1)
            cause = (
                f"ranks {gone} have exited"
                if gone
                else f"ranks {absent} did not within {mesh.timeout:g} s"
            )
            raise RuntimeError(f"{rule}; {cause}. Do not put it under `if rank == 0`")
        if waited > ROLL_CALL_SECONDS and not warned:  # they may only be slow
            warnings.warn(
                f"{rule}; still waiting for ranks {absent}. Is it under `if rank == 0`?",
                stacklevel=3,
            )
            warned = True
        time.sleep(0.1 if warned else 0.005)


@contextmanager
def raise_on_all_ranks(group: Group) -> Iterator[None]:
    """Run file work, without collectives, that can fail on some ranks only; raise the first failure on all."""
    failure = None
    try:
        yield
    except (OSError, ValueError) as error:
        failure = error
    report = failure and (isinstance(failure, OSError), str(failure))
    reports = group.gather_objects(report)
    if failure:
        raise failure
    for rank, report in zip(group.ranks, reports, strict=True):
        if report:
            raise (OSError if report[0] else ValueError)(f"{report[1]} (on rank {rank})")
