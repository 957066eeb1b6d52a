"""A model of one's own, under a plan that an example proves."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tp_attention as tpa
from tests.models import close, gradients, tiny_model, tokens
from tests.plans.models import PROJECTIONS, LanguageModel, plan_for, sharded
from tests.ranks import run_ranks, traced
from tests.targets import cases

IDS = tokens(2, 11, seed=2)


def results(model, ids, gradients_of):
    out = model(ids, labels=ids)
    out["loss"].backward()
    return out | gradients_of(model)


def every_layout(mesh, target, heads):
    for layout in PROJECTIONS:
        reference = LanguageModel(heads, layout, extras=True).double()
        model = sharded(target.put(copy.deepcopy(reference)), mesh)
        assert model.state_dict().keys() == reference.state_dict().keys()
        assert isinstance(model.blocks[0].attn, type(reference.blocks[0].attn))
        if mesh.tp_size > 1:
            assert len(model.head.weight) < len(reference.head.weight)
            assert model.blocks[1].attn.proj.weight.shape[1] < heads[0] * 8

        def expected(dtype, reference=reference):
            return results(copy.deepcopy(reference).to(dtype), IDS, gradients)

        target.check(results(model, target.put(IDS), tpa.full_gradients), expected)
        if target.dtype is None:
            close(tpa.full_state_dict(model), dict(reference.state_dict()))


@cases(
    "ranks heads",
    [(1, (6, 2)), (2, (5, 5)), (3, (6, 2)), (3, (7, 1)), (5, (12, 3))],
    gpu=[(2, (5, 1))],
)
def test_it_gives_one_devices_results_and_keeps_its_names(target, ranks, heads):
    target.run(ranks, every_layout, heads)


def count_collectives(mesh):
    model = sharded(LanguageModel((6, 6), "separate"), mesh)
    attention = model.blocks[0].attn
    out = attention(torch.randn(2, 7, 24, requires_grad=True), torch.zeros(6, 1, 7))
    with traced() as calls:
        out.sum().backward()
    return [name for name, _, _ in calls]


def test_separate_projections_share_one_all_reduce_in_backward():
    assert run_ranks(2, count_collectives)[0] == ["all_reduce"]


def with_dropout(mesh):
    model = LanguageModel((6, 6), dropout=0.5)
    torch.manual_seed(mesh.rank)
    sharded(model, mesh).train()
    masks = []
    inner = model.blocks[0].attn.inner_dropout
    inner.__class__ = type("Watched", (nn.Dropout,), {})
    type(inner).forward = lambda _, x: masks.append(F.dropout(x + 1, 0.5) > 0) or x
    return model(IDS).detach(), masks[0].tolist()


def test_dropout_differs_by_rank_on_the_heads_and_nowhere_else():
    (first, first_mask), (second, second_mask) = run_ranks(2, with_dropout)
    assert torch.equal(first, second)
    assert first_mask != second_mask


def with_only_dropout_on(mesh):
    model = sharded(LanguageModel((5, 5), dropout=0.5), mesh).eval()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.train()
    return model(IDS).detach()


def test_dropout_in_an_evaluated_model_leaves_uneven_ranks_alike():
    assert torch.equal(*run_ranks(2, with_only_dropout_on))


class NanoAttention(nn.Module):
    def __init__(self, flaw):
        super().__init__()
        self.flaw = flaw
        self.n_head = 4
        self.nh = 4
        self.n_embd = 16
        self.config = dataclasses.make_dataclass("Config", ["n_head"], frozen=True)(4)
        self.c_attn = nn.Linear(16, 48)
        self.c_proj = nn.Linear(16, 16)
        nn.init.zeros_(self.c_proj.weight)  # which would hide every flaw from a plain comparison

    def forward(self, x):
        batch, length, width = x.shape
        heads = {"attribute": self.nh, "config": self.config.n_head}.get(self.flaw, self.n_head)
        q, k, v = (
            each.view(batch, length, heads, 4).transpose(1, 2)
            for each in self.c_attn(x).split(self.n_embd, 2)
        )
        if self.flaw == "scale":
            q = q * self.n_head
        weights = (q @ k.mT).softmax(3)
        y = (weights @ v).transpose(1, 2).contiguous()
        y = y.view(batch, length, width if self.flaw == "view" else -1)
        if self.flaw == "weight":
            return F.linear(y, self.c_proj.weight)
        return (self.c_proj(y), weights) if self.flaw == "weights" else self.c_proj(y)


NANO = tpa.AttentionParallel(4, qkv="c_attn", out="c_proj")


def nano(flaw):
    return nn.Sequential(nn.LayerNorm(16), NanoAttention(flaw))


def changed(pattern, **changes):
    plan = plan_for(LanguageModel())
    return plan | {pattern: dataclasses.replace(plan[pattern], **changes)}


def assert_refused(model, mesh, plan, example, message):
    before = copy.deepcopy(model)
    random_state = torch.get_rng_state()
    with pytest.raises(ValueError, match=message):
        tpa.parallelize(model, mesh, plan=plan, example=example)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [type(each) for each in model.modules()] == [type(each) for each in before.modules()]
    assert all(parameter.grad is None for parameter in model.parameters())
    close(dict(model.state_dict()), dict(before.state_dict()))


def flawed_code(mesh):
    x = torch.randn(2, 5, 16)
    for flaw, message in {
        "view": r"1 \(NanoAttention\) fails .* at `y = y.view.* `view` .* to the full width",
        "attribute": "such a size and are not named: nh, config.n_head",
        "scale": r"output of 1 \(NanoAttention\) is the first to differ .* scale from their number",
        "weights": r"result of shape \(2, 4, 5, 5\) .* attention weights",
        "weight": "never calls 1.c_proj",
    }.items():
        assert_refused(nano(flaw), mesh, {"1": NANO}, (x,), message)

    for flaw, name in (("attribute", "nh"), ("config", "config.n_head")):
        model = nano(flaw)
        nn.init.normal_(model[1].c_proj.weight)
        config = model[1].config
        expected = model(x)
        role = dataclasses.replace(NANO, head_attributes=[name, "n_embd"])
        close(tpa.parallelize(model, mesh, plan={"1": role}, example=(x,))(x), expected)
        assert config.n_head == 4


def test_code_that_is_wrong_on_a_share_is_refused_by_its_module_and_cause():
    run_ranks(3, flawed_code)


def flawed_plans(mesh):
    model = LanguageModel(extras=True)
    attn, mlp = "blocks.*.attn", "blocks.*.mlp"
    for plan, message in [
        (changed(attn, interleaved=True), "output of blocks.0.attn .*interleaved="),
        (changed(attn, shared=["q_norm"]), "gradient of blocks.1.attn.temperature .* shared="),
        (changed(attn, per_head=["bias"]), "blocks.0.attn .* fails .* per_head="),
        (changed(attn, per_head=["q_norm"]), r"q_norm has shape \(8,\), in which nothing counts"),
        (changed(attn, per_head="bias"), r"write per_head=\['bias'\]"),
        (changed(attn, num_kv_heads=3), "qkv makes 80 features, which do not fit"),
        (changed(attn, out="o"), "blocks.0.attn has no `o`; it has qkv, proj"),
        (changed(attn, qkv=None), "needs q=, k= and v="),
        (changed(mlp, feature_attributes=[]), "blocks.0.mlp .* fails .* feature_attributes="),
        ({"block.*.mlp": plan_for(model)[mlp]}, "matches no module .* 'blocks.\\*.mlp'"),
        ({mlp: "colwise"}, "a plan maps paths to roles"),
        ({"blocks.*.norm": tpa.VocabParallel()}, "is a LayerNorm"),
    ]:
        assert_refused(model, mesh, plan, (IDS,), message)
    assert_refused(model, mesh, plan_for(model), None, "a plan needs example=")
    assert_refused(model, mesh, plan_for(model), (IDS.float(),), "does not run on .* whole model")
    assert_refused(model, mesh, None, None, "nothing to shard.* plan=")
    with pytest.raises(ValueError, match="sequence_parallel is not supported"):
        tpa.parallelize(model, mesh, True, plan=plan_for(model), example=(IDS,))
    with pytest.raises(ValueError, match="2 ranks exceed the 1 query heads"):
        sharded(LanguageModel((1, 1)), mesh)
    sharded(model, mesh)
    with pytest.raises(ValueError, match="sharded already"):
        sharded(model, mesh)


def test_a_wrong_plan_is_refused_by_its_cause_and_the_model_stays_as_it_was():
    run_ranks(2, flawed_plans)


class FlatBlock(nn.Module):
    """Attention and an MLP side by side, in a module that is the whole model."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.out = nn.Linear(8, 8)
        self.up = nn.Linear(8, 9)
        self.down = nn.Linear(9, 8)

    def forward(self, *, x):
        q, k, v = self.qkv(x).unflatten(2, (3, -1, 2)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).relu())


class Mixture(nn.Module):
    """It has a part of each kind that `parallelize` knows."""

    def __init__(self):
        super().__init__()
        self.llama = tiny_model().model
        self.narrow = nn.Linear(36, 8)
        self.flat = FlatBlock()
        self.ours = tpa.MultiHeadAttention(8, 4, 0.0)
        self.torchs = nn.TransformerEncoderLayer(8, 4, 9, 0.0, batch_first=True)
        self.pool = nn.MultiheadAttention(8, 1, batch_first=True)

    def forward(self, ids):
        x = self.flat(x=self.narrow(self.llama(ids).last_hidden_state))
        x = self.torchs(x + self.ours(x, x, x))
        return self.pool(x, x, x)[0]


FLAT = [tpa.AttentionParallel(4, qkv="qkv", out="out"), tpa.MLPParallel(up="up", down="down")]


def mixed(mesh):
    x = torch.randn(2, 5, 8)
    block = FlatBlock()
    expected = block(x=x)
    example = {"x": x + mesh.rank}  # the first rank's counts
    close(tpa.parallelize(block, mesh, plan={"": FLAT}, example=example)(x=x), expected)

    reference = Mixture()
    plan = {"flat": FLAT, "pool": tpa.Replicated()}
    model = tpa.parallelize(copy.deepcopy(reference), mesh, plan=plan, example=(IDS,))
    for each in (model, reference):
        each(IDS).sin().sum().backward()
    close(tpa.full_gradients(model), gradients(reference), 1e-4)
    pairs = zip(model.children(), reference.children(), strict=True)
    sizes = [[sum(map(torch.numel, each.parameters())) for each in pair] for pair in pairs]
    assert [own < whole for own, whole in sizes] == [True, False, True, True, True, False]


def test_a_plan_goes_together_with_the_modules_that_need_none():
    run_ranks(3, mixed)


def guarded(mesh):
    model = sharded(LanguageModel(), mesh)
    reference = LanguageModel()
    seen = []
    for each in (model, reference):
        with each.blocks[0].attn.register_forward_hook(lambda *call: seen.append(call[2])):
            each(IDS)
    close(*seen)

    for part in (model.blocks[1].attn.qkv, model.blocks[1].mlp.act):
        with part.register_forward_hook(print), pytest.raises(ValueError, match="has a hook"):
            model(IDS)
    with pytest.raises(ValueError, match="ranks disagree"):
        model(tokens(2, 7, seed=mesh.rank))
    with pytest.raises(ValueError, match=r"has no GroupedQueryAttention.* Engine"):
        tpa.Engine(model)

    twin = copy.deepcopy(model)
    model.blocks[0].mlp.down = nn.Linear(model.blocks[0].mlp.hidden, 24)
    with pytest.raises(ValueError, match="down in a GatedMLP was replaced"):
        model(IDS)
    close(twin(IDS), reference(IDS))


def test_what_would_take_a_share_for_the_whole_is_refused():
    run_ranks(2, guarded)


def recomputed_and_compiled(mesh, way):
    reference = LanguageModel((6, 1), "separate", extras=True).train()
    model = sharded(copy.deepcopy(reference), mesh)
    if way == "compile":
        run = torch.compile(model, backend="aot_eager")
    else:

        def run(ids, labels):
            return torch.utils.checkpoint.checkpoint(model, ids, labels, use_reentrant=False)

    run(IDS, IDS)["loss"].backward()
    reference(IDS, IDS)["loss"].backward()
    close(tpa.full_gradients(model), gradients(reference), 1e-4)


@pytest.mark.parametrize("way", ["recompute", pytest.param("compile", marks=pytest.mark.slow)])
def test_it_can_be_recomputed_and_compiled(way):
    run_ranks(2, recomputed_and_compiled, way)


def described(mesh):
    model = sharded(LanguageModel(), mesh)
    return tpa.describe(model), sum(x.nbytes for x in model.parameters())


def test_describe_gives_every_ranks_shapes_and_bytes():
    found = run_ranks(3, described)
    assert len({text for text, _ in found}) == 1
    rows = {line.split("  ")[0]: line for line in found[0][0].splitlines()}
    assert rows["blocks.*.attn.proj.weight"].split()[1:5] == ["2", "24×48", "24×16,", "3.00"]
    assert rows["blocks.*.norm.weight"].count("whole, 192 B") == 3
    assert "head.weight" not in rows  # it is the embedding's
    assert rows["total"].split()[-6::2] == [f"{size / 1024:.2f}" for _, size in found]
