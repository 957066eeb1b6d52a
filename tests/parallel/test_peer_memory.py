"""Peer memory is used where it is known not to hang and has stood its trial."""

from dataclasses import replace

import pytest
import torch

import tp_attention as tpa
from tests import replay
from tests.models import assert_generates, model_pair, tokens
from tests.targets import Slow, cases
from tp_attention.inference.graphs.capture import capture
from tp_attention.inference.graphs.peer_trial import PeerRoute
from tp_attention.kernels import trial, verdicts
from tp_attention.parallel.communication.transports import peer_memory
from tp_attention.parallel.communication.transports.peer_memory import MAX_BYTES, PeerMemory


@pytest.mark.parametrize(
    ("switch", "peer", "linked", "limit"),
    [
        ("", ("here", "b"), "ab", None),
        ("", ("here", "b"), "a", "NVLink does not join"),
        ("", ("here", "a"), "ab", "NVLink does not join"),  # two ranks on one GPU
        ("1", ("here", "b"), "a", None),
        ("1", ("there", "b"), "ab", "several hosts"),
        ("0", ("here", "b"), "ab", "TP_ATTENTION_PEER_MEMORY=0"),
    ],
)
def test_it_is_tried_over_nvlink_or_on_request(switch, peer, linked, limit, monkeypatch):
    monkeypatch.setenv(peer_memory.SWITCH, switch)
    monkeypatch.setattr(peer_memory, "_uuid", lambda _: "a")
    monkeypatch.setattr(peer_memory, "_linked_to", lambda _: set(linked))
    reason = peer_memory.why_not(torch.device("cuda", 0), lambda own: [("here", own[1]), peer])
    if limit is None:
        assert reason is None
    else:
        assert limit in reason


def test_pytorch_has_the_names_by_which_nvlink_is_found():
    from torch._C._autograd import DeviceType
    from torch._C._distributed_c10d import _detect_dma_connectivity

    assert torch.autograd.DeviceType is DeviceType
    if not torch.cuda.is_available():
        # It fails for want of a GPU. Wrong arguments would give a TypeError.
        with pytest.raises(RuntimeError):
            _detect_dma_connectivity(DeviceType.CUDA, "nvlink")


def decoding(mesh, target, connects):
    """On the CPU, `connect` fails by itself, and a stand-in for it sends by gloo."""
    if target.interpreted:
        replay.install(tried=True)
        peer_memory.serves = lambda _: True
        peer_memory._uuid = str
    if target.interpreted and connects:
        PeerMemory.connect = lambda group, *_: PeerMemory(group, None)
    model, reference = model_pair(mesh, head_dim=16, num_hidden_layers=1)
    cache = tpa.ShardedCache(target.put(model), 9, 2)
    with replay.counted() as counts:
        assert_generates(target, model, reference, {"input_ids": tokens(2, 4)}, 3, cache)
    if not target.replays:
        return None
    (verdict,) = (each for route, each in trial.reached().items() if isinstance(route, PeerRoute))
    assert counts["replays"] == 2
    assert isinstance(mesh.tp.device, PeerMemory) == connects
    assert (verdict.reason is None) == connects

    sums = []
    # For a target without a dtype, `check` wants equal dtypes.
    exact = torch.float64 if target.dtype else torch.float32
    group = replace(mesh.tp, shared=None)
    # The last three are misaligned, of an odd size, and too large.
    for start, stop in ((0, 4096), (1, 9), (0, 7), (0, MAX_BYTES)):
        every = torch.randn(mesh.tp_size, stop).to(target.dtype or torch.float32)
        own = target.put(every[mesh.rank])
        recording = capture(
            lambda x=own, at=start: group.all_reduce(x.clone()[at:], in_place=True), mesh, group
        )
        sums.append(recording.replay().cpu())
        target.check(sums[-1], lambda dtype, x=every[:, start:]: sum(x.to(dtype or exact)))
    return [x.tolist() for x in sums]


@cases(
    "ranks connects",
    interpreted=[Slow((2, False)), Slow((2, True))],
    gpu_float32=[(3, True)],
    gpu_bfloat16=[(2, True)],
)
def test_steps_replay_with_it_or_without_and_its_sums_are_bit_equal(
    target, ranks, connects, tmp_path
):
    switches = {peer_memory.SWITCH: "1", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
    switches[verdicts.FOLDER] = str(tmp_path)
    first, *others = target.run(
        ranks,
        decoding,
        connects,
        may_drop=not connects,
        env=lambda rank: target.environment(ranks, rank) | switches,
    )
    assert all(other == first for other in others)
