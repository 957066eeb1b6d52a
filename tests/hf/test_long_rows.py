"""The loss in chunks, and layers in pieces."""

from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import tp_attention as tpa
from tests.models import cast, close, gradients, model_pair, tokens
from tests.ranks import run_ranks
from tests.targets import cases
from tp_attention.hf.compat import enable_recomputation
from tp_attention.hf.running.call import loss_alone
from tp_attention.parallel.communication import collectives
from tp_attention.parallel.layers import recompute
from tp_attention.parallel.loss import scores


class Largest(TorchDispatchMode):
    """The most rows in any result with that many columns."""

    def __init__(self, columns):
        super().__init__()
        self.columns, self.rows = columns, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        for x in tree_leaves(out):
            if torch.is_tensor(x) and x.shape[-1:] == (self.columns,):
                self.rows = max(self.rows, x.numel() // self.columns)
        return out


def step(model, ids, labels, whole=gradients, **options):
    model.zero_grad()
    loss = model.train()(ids, labels=labels, **options).loss
    (3 * loss).backward(retain_graph=True)
    loss.backward()
    return {"loss": loss.detach()} | whole(model)


def chunked(mesh, target, family):
    whole, scores.CHUNK = scores.CHUNK, 200 if target.device == "cpu" else 20
    model, reference = model_pair(mesh, family, tie_word_embeddings=family != "granite")
    ids = tokens(2, 40)
    for labels, options in (
        (ids.where(ids % 3 > 0, -100), {}),
        (ids, {"shift_labels": ids, "num_items_in_batch": 7}),
    ):
        found = step(
            target.put(model),
            *map(target.put, (ids, labels)),
            tpa.full_gradients,
            **target.put(options),
        )
        target.check(found, lambda dtype: step(cast(reference, dtype), ids, labels, **options))  # noqa: B023
    nothing = step(model, target.put(ids), target.put(0 * ids - 100), num_items_in_batch=1)
    assert "model.norm.weight" in nothing and not any(x.any() for x in nothing.values())
    scores.CHUNK = whole


@cases("ranks family", [(3, "gemma2"), (2, "granite")], gpu=[(1, "gemma2")])
def test_the_loss_in_chunks_is_exact_with_softcaps_scales_ties_and_a_second_backward(
    target, ranks, family
):
    target.run(ranks, chunked, family)


def costs(mesh):
    scores.CHUNK, collectives._AT_ONCE = 5000, 9000
    (model, reference), ids = model_pair(mesh, vocab_size=2000), tokens(1, 101)

    def flops(learned):
        with FlopCounterMode(display=False) as counter, Largest(1000) as largest:
            model(ids, labels=ids.where(torch.arange(101) > 100 - learned, -100)).loss.backward()
        assert largest.rows <= 36  # the hidden size
        return counter.get_total_flops()

    model.train()
    assert flops(100) - flops(10) in [
        90 * each * 2 * 36 * 1000 for each in (2, 3)
    ]  # it may not know `addmm_`
    with torch.no_grad():
        expected = reference(ids, labels=ids)
        with loss_alone(), Largest(1000) as largest:
            close(model.eval()(ids, labels=ids).loss, expected.loss)
        assert largest.rows <= 36
        close(model(ids, labels=ids).logits, expected.logits)
    for each in (model, reference):
        each.lm_head.register_forward_hook(lambda _, args, logits: logits / 2)
    close(step(model, ids, ids, tpa.full_gradients), step(reference, ids, ids))


def test_no_rank_holds_all_logits_or_computes_a_masked_tokens_and_whoever_reads_them_gets_them():
    run_ranks(2, costs)


def pieces(mesh, target, split, offload):
    model, reference = model_pair(mesh, sequence_parallel=split, intermediate_size=106)
    ids, whole = tokens(1, 131), dict(recompute.PIECE)
    recompute.PIECE[target.device] = 32
    enable_recomputation(target.put(model), offload)
    with (
        Largest(106 // mesh.tp_size) as largest,
        mock.patch.object(F, "silu", wraps=F.silu) as activation,
    ):
        found = step(model, target.put(ids), target.put(ids), lambda _: {})
    found |= tpa.full_gradients(model)
    recompute.PIECE.clear(), recompute.PIECE.update(whole)
    target.check(found, lambda dtype: step(cast(reference, dtype), ids, ids))
    assert largest.rows <= 36
    assert (
        activation.call_count == 2 * 4 * 3
    )  # for each layer and piece: forward, and once for each backward


@cases("ranks split offload", [(2, True, False), (2, False, True)], gpu=[(1, False, True)])
def test_under_checkpointing_the_mlp_runs_in_pieces_and_no_more_often(
    target, ranks, split, offload
):
    target.run(ranks, pieces, split, offload)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_step_with_context_parallelism_and_pieces_stays_on_the_device(family, monkeypatch):
    monkeypatch.setitem(recompute.PIECE, "meta", 2)
    model = (
        model_pair(tpa.Mesh(3, cp_size=2), family, sequence_parallel=True)[0]
        .to("meta", torch.bfloat16)
        .train()
    )
    enable_recomputation(model)
    ids = tokens(2, 19).to("meta")
    model(ids, labels=ids, position_ids=torch.arange(19)[None] % 6).loss.backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


def evaluated(mesh, folder):
    scores.CHUNK, rows = 5000, [{"input_ids": ids, "labels": ids} for ids in tokens(2, 60)]
    model, reference = model_pair(mesh, vocab_size=2000, use_cache=False)
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True)
    with Largest(1000) as largest:
        loss = tpa.Trainer(model, arguments).evaluate(rows)["eval_loss"]
    close(torch.tensor(loss), reference(tokens(2, 60), labels=tokens(2, 60)).loss)
    assert largest.rows <= 36
    assert tpa.Trainer(model, arguments).predict(rows).predictions.shape == (2, 60, 2000)


@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
def test_trainer_evaluates_a_loss_in_chunks_and_still_predicts(tmp_path):
    run_ranks(2, evaluated, tmp_path)
