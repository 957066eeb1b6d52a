"""Turn disagreement between ranks into an error on all of them, not a hang or a wrong result."""

import time
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from .group import Group
from .mesh import Mesh

ROLL_CALL_SECONDS = 30.0  # How long a roll call waits before it warns.
_WORDS_PER_SUM = 1 << 24
_SAMPLED_WORDS = 1 << 19


def fingerprint(x: Tensor) -> str:
    """Describe a tensor by its dtype, its shape and a checksum.

    The checksum covers every value, and the order of an evenly spaced sample of them.
    """
    description = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
    if x.is_meta or not x.numel():
        return description
    word_type = torch.uint8 if x.itemsize == 1 else torch.int16
    words = x.detach().reshape(-1).contiguous().view(word_type)
    # A sum of integers is exact, in whatever order a device adds them.
    total = sum(chunk.sum() for chunk in words.split(_WORDS_PER_SUM))
    odd_step = (words.numel() // _SAMPLED_WORDS) | 1
    sample = words[::odd_step].cpu().numpy().tobytes()
    return f"{description} with checksum {zlib.crc32(sample, int(total) % 2**32):08x}"


def agree(group: Group, occasion: str, values: Mapping[str, object], advice: str = "") -> None:
    """Raise a ValueError on every rank unless all pass the same values. Every rank must call it.

    Args:
        group: The ranks that must agree.
        occasion: What they are doing, for the error message. They must agree on this too.
        values: By name. Tensors are compared by fingerprint, and the rest by `repr`.
        advice: A sentence to end the error message with.
    """
    if group.is_local:
        return
    own = {"the call": occasion}
    for name, value in values.items():
        own[name] = fingerprint(value) if isinstance(value, Tensor) else repr(value)

    first, *others = group.gather_objects(own)
    for rank, other in zip(group.ranks[1:], others, strict=True):
        for name in first | other:
            if first.get(name) != other.get(name):
                message = (
                    f"ranks disagree on {name} in {occasion}: "
                    f"rank {group.ranks[0]} has {first.get(name)}, "
                    f"rank {rank} has {other.get(name)}"
                )
                raise ValueError(f"{message}. {advice}" if advice else message)


def roll_call(mesh: Mesh, group: Group, call: str) -> None:
    """Wait for all ranks to enter `call`, which people tend to put under `if rank == 0`.

    Each rank counts its calls in the store. Unlike an unanswered collective, an unanswered counter
    leaves the group usable.

    Raises:
        RuntimeError: If a rank has exited, or does not come within the mesh's timeout.
    """
    if mesh.store is None or group.is_local:
        return
    counters = {rank: f"{call} {group.ranks} {rank}" for rank in group.ranks}
    turn = mesh.store.add(counters[mesh.rank], 1)
    rule = f"every rank must call {call}, since each holds a part"
    start = time.monotonic()
    has_warned = False

    while True:
        dead = group.dead_ranks()  # Ask this first, because a rank may answer and then exit.
        absent = [rank for rank, key in counters.items() if mesh.store.add(key, 0) < turn]
        if not absent:
            return

        waited = time.monotonic() - start
        exited = [rank for rank in absent if rank in dead]
        if exited or waited > mesh.timeout:
            mesh.store.add(counters[mesh.rank], -1)  # This call does not count.
            if exited:
                cause = f"ranks {exited} have exited"
            else:
                cause = f"ranks {absent} did not within {mesh.timeout:g} s"
            raise RuntimeError(f"{rule}; {cause}. Do not put it under `if rank == 0`")

        if waited > ROLL_CALL_SECONDS and not has_warned:  # They may only be slow.
            message = f"{rule}; still waiting for ranks {absent}. Is it under `if rank == 0`?"
            warnings.warn(message, stacklevel=3)
            has_warned = True
        time.sleep(0.1 if has_warned else 0.005)


@contextmanager
def raise_on_all_ranks(group: Group) -> Iterator[None]:
    """Run work that can fail on some ranks only, such as on files, and raise on all if it does.

    Every rank must enter it, and the work must make no collective. It passes on an OSError or a
    ValueError: each rank raises its own, or else that of the first rank that failed.
    """
    try:
        yield
    except (OSError, ValueError) as error:
        kind = OSError if isinstance(error, OSError) else ValueError
        group.gather_objects((kind, str(error)))
        raise

    failures: list[tuple[type[Exception], str] | None] = group.gather_objects(None)
    for rank, failure in zip(group.ranks, failures, strict=True):
        if failure is not None:
            error_type, message = failure
            raise error_type(f"{message} (on rank {rank})")
