"""What a text-only program stores from a multimodal Gemma 3, as `stored.py` does for a Llama.

Earlier releases loaded only the text model, so their files have its names.
"""

import sys
from pathlib import Path

import torch

import tp_attention as tpa

IDS = torch.randint(2, 90, (2, 14), generator=torch.Generator().manual_seed(0))


def going_on(mesh, folder, writes):
    from peft import LoraConfig

    def fresh():
        return tpa.from_pretrained(folder / "model", mesh, torch.float32)

    def train():
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    found = {}
    model = fresh().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
    if writes:
        train()
        tpa.save_checkpoint(folder / "checkpoint", model, optimizer)
        model.save_pretrained(folder / "exported")
    else:
        tpa.load_checkpoint(folder / "checkpoint", model, optimizer)
    train()

    with torch.no_grad():
        found["checkpoint"] = model(IDS).logits
        found["exported"] = tpa.from_pretrained(folder / "exported", mesh)(IDS).logits

        model = fresh()
        cache = tpa.ShardedCache(model, 20, 2)
        if writes:
            model(IDS[:, :11], past_key_values=cache)
            cache.save(folder / "text.kv")
        else:
            cache.load(folder / "text.kv")
        found["cache"] = model(IDS[:, 11:], past_key_values=cache).logits

        if writes:
            config = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
            model = tpa.get_peft_model(fresh(), config)
            model.save_pretrained(folder / "adapter")
        else:
            model = tpa.load_adapter(fresh(), folder / "adapter")
        found["adapter"] = model(IDS).logits
    return found


if __name__ == "__main__":
    mesh = tpa.init(device="cpu")
    folder = Path(sys.argv[1])
    found = going_on(mesh, folder, writes=True)
    if mesh.tp_rank == 0:
        torch.save(found, folder / "expected.pt")
