"""Write each kind of file that users keep, or go on from it.

To run on any release, it uses public names only. Started as `stored.py FOLDER` on two ranks, it
writes. `going_on` is called by the writer, and later by the reader.
"""

import inspect
import json
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

import tp_attention as tpa

IDS = torch.randint(2, 250, (2, 14), generator=torch.Generator().manual_seed(0))


def train(model, optimizer):
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def going_on(mesh, folder, writes):
    """What each stored thing gives when work goes on from it."""

    from peft import LoraConfig

    def fresh():
        return tpa.from_pretrained(folder / "model", mesh, torch.float32)

    def adam(model):
        return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)

    found, model = {}, fresh().train()
    optimizer = adam(model)
    if writes:
        train(model, optimizer)
        tpa.save_checkpoint(folder / "checkpoint", model, optimizer, extra={"step": 1})
        model.save_pretrained(folder / "exported")
    else:
        assert tpa.load_checkpoint(folder / "checkpoint", model, optimizer) == {"step": 1}
    found["random"] = torch.rand(3)
    train(model, optimizer)
    found["checkpoint"] = tpa.full_state_dict(model)
    found["exported"] = tpa.full_state_dict(tpa.from_pretrained(folder / "exported", mesh))

    with torch.no_grad():
        for dtype in (torch.float32, torch.float8_e4m3fn):
            cache = tpa.ShardedCache(model := fresh(), 20, 2, dtype)
            if writes:
                model(IDS[:, :11], past_key_values=cache)
                cache.save(folder / f"{dtype}.kv", {"title": "é"})
            else:
                assert cache.load(folder / f"{dtype}.kv") == {"title": "é"}
            options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
            found[f"cache in {dtype}"] = model.generate(
                IDS, past_key_values=cache, **options
            ).logits[0]

        if writes:
            model = tpa.get_peft_model(
                fresh(), LoraConfig(target_modules="all-linear", init_lora_weights=False)
            )
            model.save_pretrained(folder / "adapter")
        else:
            model = tpa.load_adapter(fresh(), folder / "adapter")
        found["adapter"] = model(IDS).logits

    if find_spec("deepspeed"):
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "zero_optimization": {"stage": 1, "reduce_bucket_size": 3000},
        }
        engine = tpa.initialize_deepspeed(
            model=(model := fresh()), config=config, optimizer=adam(model)
        )[0]
        if writes:
            engine.backward(engine(IDS, labels=IDS).loss)
            engine.step()
            engine.save_checkpoint(folder / "deepspeed")
        else:
            engine.load_checkpoint(folder / "deepspeed")
        engine.backward(engine(IDS, labels=IDS).loss)
        engine.step()
        found["deepspeed"] = tpa.full_state_dict(engine)
    return found


def surface():
    """Every public name, with the parameters of each function, constructor and `forward`."""

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [
            [
                each.name,
                each.kind.name,
                "required" if each.default is each.empty else repr(each.default),
            ]
            for each in found
        ]

    named = {name: getattr(tpa, name) for name in dir(tpa) if name != "parallel"}
    named |= {f"parallel.{name}": getattr(tpa.parallel, name) for name in tpa.parallel.__all__}
    named |= {
        f"{name}.forward": each.forward for name, each in named.items() if hasattr(each, "forward")
    }
    return {
        name: [] if name.endswith("Error") else parameters(each) for name, each in named.items()
    }


if __name__ == "__main__":
    mesh, folder = tpa.init(device="cpu"), Path(sys.argv[1])
    found = going_on(mesh, folder, writes=True)
    if mesh.tp_rank == 0:
        torch.save(found, folder / "expected.pt")
        (folder / "surface.json").write_text(json.dumps({"file": tpa.__file__, "names": surface()}))
