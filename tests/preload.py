"""What the forkserver imports once, so that no rank has to."""

import gc
import os
import sys
import threading
from importlib import import_module
from importlib.util import find_spec

os.environ["OMP_NUM_THREADS"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = (
    "1"  # the usual check starts CUDA, which no fork survives
)
sys.modules["triton"] = (
    None  # it picks its interpreter or its compiler on import, and that is each test's choice
)

import torch
from tqdm import tqdm

import tp_attention as tpa
from tests.models import FAMILIES, tiny_model
from tp_attention.kernels import measure

measure.speedup = lambda *_: 1.0  # as in conftest.py
tqdm.set_lock(threading.RLock())  # its own is a file in /dev/shm, which a killed rank would leave
for name in (
    "pytest",
    "torch._dynamo",
    "torch.testing",
    "tp_attention.launch.commands.train",
    "tp_attention.launch.commands.generate",
):
    import_module(name)
for family in FAMILIES:
    tiny_model(family)
for name, needs in (
    ("parallelize", "torch"),
    ("get_peft_model", "peft"),
    ("Trainer", "accelerate"),
):
    if find_spec(needs):
        getattr(tpa, name)
if find_spec("trl"):
    import_module("tp_attention.trl")
if find_spec("deepspeed") and not torch.cuda.device_count():
    import_module("deepspeed").ops.__compatible_ops__  # noqa: B018 - probes for compilers on first use
    import_module("torch._inductor.compile_fx")
del sys.modules["triton"]
gc.freeze()
