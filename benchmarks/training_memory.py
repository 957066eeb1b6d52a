"""Saved activations at TP 4, and Adam's state under ZeRO-1 at TP 2 x DP 2, against one device."""

import argparse
import copy
import sys
from contextlib import redirect_stdout
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import tp_attention as tpa
from benchmarks.common import on_cpu_ranks
from tp_attention.tables import readable


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    return on_cpu_ranks(4, 1, measure, parser.parse_args(argv).tokens)


def measure(mesh: tpa.Mesh, tokens: int) -> None:
    config = LlamaConfig(
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=4,
        vocab_size=8000,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    )
    torch.manual_seed(0)
    whole = AutoModelForCausalLM.from_config(config).train()
    ids = torch.randint(8000, (1, tokens))
    one = saved_bytes(whole, ids)
    report(mesh, "activations, transformers on one device", one, one)
    for name, split in (("TP 4", False), ("TP 4 with sequence parallelism", True)):
        sharded = tpa.parallelize(copy.deepcopy(whole), mesh, split)
        report(mesh, f"activations, {name}", saved_bytes(sharded, ids), one)

    model = tpa.parallelize(copy.deepcopy(whole), tpa.init(tp=2, device="cpu"))
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 10**6},
    }
    with redirect_stdout(sys.stderr):
        engine = tpa.initialize_deepspeed(
            model=model, config=settings, optimizer=torch.optim.AdamW(model.parameters())
        )[0]
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
    plain = torch.optim.AdamW(whole.parameters())
    whole(ids, labels=ids).loss.backward()
    plain.step()
    own_state = state_bytes(engine.basic_optimizer)
    report(mesh, "Adam's state, ZeRO-1 at TP 2 x DP 2", own_state, state_bytes(plain))


def saved_bytes(model: Any, ids: torch.Tensor) -> int:
    """Return the size of the distinct storages that autograd keeps, weights aside."""
    storages = {}

    def note(x: torch.Tensor) -> torch.Tensor:
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(ids, labels=ids)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    return sum(value.nbytes for state in optimizer.state.values() for value in state.values())


def report(mesh: tpa.Mesh, name: str, size: int, whole: int) -> None:
    fullest = max(mesh.world.gather_objects(size))
    if mesh.rank == 0:
        print(f"{name}: {readable(fullest)} on the fullest rank, {fullest / whole:.1%}")
