"""A stock Accelerate loop."""

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import tp_attention as tpa
from tests.models import close, tiny_model, tokens
from tests.ranks import run_ranks
from tests.targets import cases
from tests.training import adam

accelerate = pytest.importorskip("accelerate")


def with_accelerates_own(mesh):
    optimizer = adam(tpa.parallelize(tiny_model(), mesh))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    with pytest.raises(ValueError, match=rf"{mesh.size} times too fast.*tpa\.Accelerator\(mesh\)"):
        accelerate.Accelerator(cpu=True).prepare(optimizer, scheduler)


@pytest.mark.parametrize(("ranks", "cp"), [(2, 1), (3, 1), (2, 2)])
def test_accelerates_own_scheduler_is_refused(ranks, cp):
    run_ranks(ranks, with_accelerates_own, cp=cp)


def stock_loop(accelerator, model, folder, epochs):
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=8)
    loader = DataLoader(tokens(16, 7), batch_size=2)
    held_out = DataLoader(tokens(5, 7, 2), batch_size=2)
    model, optimizer, loader, held_out, scheduler = accelerator.prepare(
        model, optimizer, loader, held_out, scheduler
    )
    if epochs.start:
        accelerator.load_state(folder / "state")
    for _ in epochs:
        for ids in loader:
            with accelerator.accumulate(model):
                loss = model.train()(ids, labels=ids).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    accelerator.save_state(folder / "state")

    logits = []
    rows = []
    for ids in held_out:
        logits.append(accelerator.gather_for_metrics(model.eval()(ids).logits.detach()).cpu())
        rows += accelerator.gather_for_metrics(ids.tolist())
    with accelerator.split_between_processes(list(range(6))) as share:
        total = accelerator.reduce(torch.tensor(sum(share), device=accelerator.device))
    assert rows == tokens(5, 7, 2).tolist() and total == 15
    accelerator.wait_for_everyone()
    accelerator.unwrap_model(model).save_pretrained(
        folder / "model",
        is_main_process=accelerator.is_main_process,
        save_function=accelerator.save,
        state_dict=accelerator.get_state_dict(model),
    )
    accelerator.wait_for_everyone()
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "model").state_dict()
    return saved | {"logits": torch.cat(logits), "rate": torch.tensor(scheduler.get_last_lr())}


def ours(mesh, target, folder, epochs):
    accelerator = tpa.Accelerator(mesh, gradient_accumulation_steps=2)
    return stock_loop(accelerator, tpa.parallelize(tiny_model(), mesh), folder, epochs)


def theirs(mesh, folder):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    return stock_loop(accelerator, tiny_model(), folder, range(2))


@cases("first second dp", [(2, 3, 1), (1, 2, 2)], gpu_float32=[(1, 1, 1)])
def test_with_ours_it_runs_unchanged_and_resumes_at_another_tp_size(
    target, first, second, dp, tmp_path
):
    expected = run_ranks(dp, theirs, tmp_path / "theirs", tp=1)[0]
    target.run(first * dp, ours, tmp_path, range(1), tp=first, apart=True)
    for found in target.run(second * dp, ours, tmp_path, range(1, 2), tp=second, apart=True):
        close(found, expected, 2e-4)
