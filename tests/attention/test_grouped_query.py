import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, DynamicCache, PretrainedConfig, StaticCache

import tp_attention as tpa
from tests.attention import formulas
from tests.models import close, tiny_config, tiny_model, tokens
from tests.ranks import run_ranks, traced
from tests.targets import CPU, HEAD_SIZES, Slow, cases
from tp_attention.attention.batch import find_documents

SHAPES = [(8, 2), (8, 1), (14, 2), (9, 3), (12, 3), (40, 10), (28, 4), (8, 8)]
POSITIONS = torch.arange(9)[None]


def build(mesh=None, heads=(6, 2), target=CPU, **changes):
    config = tiny_config(heads=heads, attention_bias=False, **changes)
    config.hidden_size = 32
    attention = tpa.GroupedQueryAttention(config, mesh=mesh).double()
    weights = formulas.leaves(tpa.full_state_dict(attention))
    return target.put(attention), weights, torch.randn(2, 9, 32).double().requires_grad_()


def assert_matches(attention, weights, x, positions, given, meant, target=CPU, head_dim=8):
    def formula(tensors):
        return formulas.grouped_query(tensors, tensors["x"], positions, meant, head_dim)

    ours = target.put(x.detach()).requires_grad_()
    out = attention(ours, positions, causal_mask=target.put(given))
    attention.zero_grad()
    out.sin().sum().backward()
    found = {"out": out, "x": ours.grad} | tpa.full_gradients(attention)
    target.check(found, partial(formulas.with_gradients, formula, weights | {"x": x}))


def every_shape(mesh, target, size):
    for heads in SHAPES:
        attention, weights, x = build(mesh, heads, target, head_dim=size)
        q, kv = tpa.plan_heads(*heads, mesh.tp_size)[mesh.rank]
        assert len(attention.q_proj.weight) == size * len(q)
        assert len(attention.k_proj.weight) == size * len(kv)
        positions = POSITIONS + torch.tensor([[0], [300]])
        assert_matches(attention, weights, x, positions, None, formulas.causal(9), target, size)


@cases(
    "ranks size",
    [(ranks, 8) if ranks < 6 else Slow((ranks, 8)) for ranks in range(1, 9)],
    gpu=[(1, size) for size in HEAD_SIZES],
)
def test_outputs_and_gradients_match_the_formula_for_every_head_shape(target, ranks, size):
    target.run(ranks, every_shape, size, shared_memory=ranks % 2 == 0)


def masks_and_documents(mesh, target):
    attention, weights, x = build(mesh, target=target)
    for shape in [(1, 1, 9, 9), (2, 1, 9, 9), (2, 6, 9, 9), (9, 9)]:
        mask = torch.rand(shape) > 0.5
        mask[..., 3, :] = False
        for given in (mask, torch.randn(shape).double().masked_fill(~mask, -torch.inf)):
            assert_matches(attention, weights, x, POSITIONS, given, given, target)
    assert_matches(attention, weights, x, POSITIONS, mask.long(), mask, target)
    packed = torch.tensor([[0, 1, 2, 0, 0, 1, 2, 3, 4], [5, 6, 7, 8, 9, 10, 11, 0, 1]])
    for positions in (packed, packed[:1]):
        document = (positions == 0).cumsum(1)
        within = (document[:, None, :, None] == document[:, None, None]) & formulas.causal(9)
        assert_matches(attention, weights, x, positions, None, within, target)
    assert_matches(attention, weights, x, POSITIONS // 2, None, formulas.causal(9), target)


@cases("ranks", [1, 3], gpu=[1])
def test_a_mask_alone_governs_and_packed_documents_stay_apart(target, ranks):
    target.run(ranks, masks_and_documents)


@pytest.mark.parametrize(
    ("positions", "real", "documents"),
    [
        ([[0, 0, 1, 1, 2, 2]], None, None),
        ([[0, 0, 1, 1, 0, 0, 1]], None, [[4, 3]]),
        ([[0, 0, 1, 2, 0, 0]], None, [[1, 3, 1, 1]]),
        ([[3, 4, 4, 2, 3]], None, [[3, 2]]),
        ([[0, 0, 1, 1], [0, 0, 1, 2]], None, [[4], [1, 3]]),
        ([[0, 0, 0, 1, 2]], [[0, 0, 1, 1, 1]], None),
        ([[1, 1, 0, 0, 1]], [[0, 0, 1, 1, 1]], [[3, 2]]),
    ],
)
def test_a_document_starts_where_the_position_falls_or_at_a_lone_repeat_of_zero(
    positions, real, documents
):
    padding = None if real is None else torch.tensor(real).bool()
    assert find_documents(torch.tensor(positions), padding) == documents


def learned_mask(mesh):
    attention, weights, x = build(mesh)
    for shape in [(1, 6, 9, 9), (1, 1, 9, 9)]:
        bias = torch.randn(shape).double().requires_grad_()
        outs = (
            attention(x, POSITIONS, causal_mask=bias),
            formulas.grouped_query(weights, x, POSITIONS, bias, 8),
        )
        close(*(torch.autograd.grad(out.sin().sum(), bias)[0] for out in outs))


def test_a_learned_additive_mask_gets_its_whole_gradient():
    run_ranks(3, learned_mask)


class Evicting(Cache):
    """Keeps the first token and the last three, and has nothing but `update`."""

    def __init__(self):
        self.kept = []

    def update(self, k, v, layer_idx):
        k, v = (torch.cat([*old, new], 2) for *old, new in zip(*self.kept, (k, v), strict=True))
        self.kept = [[torch.cat([x[:, :, :1], x[:, :, -3:]], 2) for x in (k, v)]]
        return k, v


@torch.no_grad()
def caches(mesh, target):
    attention, weights, x = build(mesh, target=target)

    def formula(mask, dtype):
        leaves = formulas.leaves(weights, dtype)
        return formulas.grouped_query(leaves, x.to(dtype or x.dtype), POSITIONS, mask, 8)

    kv_heads = len(tpa.plan_heads(6, 2, mesh.tp_size)[mesh.rank].kv)
    full = tiny_config()
    sliding = tiny_config("mistral", sliding_window=4)
    evicted = formulas.causal(9)
    evicted[5:, 1] = evicted[8, 1:5] = False
    stack = nn.ModuleList([copy.deepcopy(attention), attention])
    for cache, meant in [
        (DynamicCache(), formulas.causal(9)),
        (StaticCache(full, 12), formulas.causal(9)),
        (DynamicCache(config=sliding), formulas.causal(9, 4)),
        (StaticCache(sliding, 12), formulas.causal(9, 4)),
        (Evicting(), evicted),
        (tpa.ShardedCache(stack, 9, 2), formulas.causal(9)),
    ]:
        parts = zip(target.put(x).split([5, 3, 1], 1), POSITIONS.split([5, 3, 1], 1), strict=True)
        out = torch.cat([attention(part, positions, cache, 1) for part, positions in parts], 1)
        target.check(out, partial(formula, meant))
        if not isinstance(cache, Evicting):
            assert cache.layers[1].keys.shape[1] == kv_heads
    mask = torch.rand(2, 6, 9, 9).gt(0.4) & formulas.causal(9)
    for cache in (DynamicCache(), StaticCache(full, 12), tpa.ShardedCache(attention, 9, 2)):
        spans = [slice(0, 5), slice(5, 8), slice(8, 9)]
        out = [
            attention(target.put(x[:, s]), POSITIONS[:, s], cache, 0, mask[:, :, s, : s.stop])
            for s in spans
        ]
        target.check(torch.cat(out, 1), partial(formula, mask))


@cases("ranks", [1, 2, 5], gpu=[1])
def test_five_three_and_one_tokens_equal_one_pass_with_any_cache(target, ranks):
    target.run(ranks, caches)


def count_collectives(mesh, heads):
    attention, _, x = build(mesh, heads)
    with traced() as forward:
        out = attention(x, POSITIONS)
    with traced() as backward:
        out.sum().backward()
    return forward, backward, x.nbytes


@pytest.mark.parametrize(("heads", "for_shared_weights"), [((8, 4), 0), ((8, 2), 2)])
def test_attention_costs_one_all_reduce_each_way(heads, for_shared_weights):
    forward, backward, size = run_ranks(4, count_collectives, heads)[0]
    assert forward == [("all_reduce", (0, 1, 2, 3), size)]
    assert backward == [("all_reduce", (0, 1), 8 * 32 * 8)] * for_shared_weights + forward


def dropout(mesh):
    attention, _, x = build(mesh, (3, 1), attention_dropout=0.5)
    attention.q_proj.weight.data.zero_()  # all heads are now alike but for their dropout
    seen = []
    attention.o_proj.register_forward_pre_hook(
        lambda _, args: seen.append(args[0].detach().unflatten(2, (3, 8)))
    )
    results = []
    for call in (attention, lambda *args: checkpoint(attention, *args, use_reentrant=False)):
        torch.manual_seed(5)
        results.append(torch.autograd.grad(call(x, POSITIONS).sum(), x)[0])
    close(*results)
    assert not torch.equal(attention(x, POSITIONS), attention(x, POSITIONS))
    assert torch.equal(attention.eval()(x, POSITIONS), attention(x, POSITIONS))
    return seen[0], seen[-1], torch.rand(4)


def test_dropout_differs_by_rank_repeats_in_recomputation_and_keeps_the_shared_stream_in_step():
    first, second = run_ranks(2, dropout)
    assert not torch.allclose(first[0][:, :, 0], first[0][:, :, 2])  # each rank's first head
    close(first[1][:, :, 0], first[1][:, :, 2])
    assert torch.equal(first[2], second[2])


def compiled(mesh, split):
    attention, weights, x = build(mesh)
    attention.sequence_parallel = split
    traced_whole = torch.compile(attention, fullgraph=True, backend="aot_eager")

    def call(x, positions, causal_mask):
        if not split:
            return traced_whole(x, positions, causal_mask=causal_mask)
        part = tpa.parallel.split_sequence(x, mesh)
        return tpa.parallel.gather_sequence(traced_whole(part, positions), mesh, 9)

    model = nn.Sequential()
    model.forward = call
    model._modules = attention._modules
    assert_matches(model, weights, x, POSITIONS, None, formulas.causal(9))
    with pytest.raises(RuntimeError, match="packed documents"):
        call(x, POSITIONS % 4, None)


@pytest.mark.parametrize(("ranks", "split"), [(3, False), (2, True)])
def test_compile_traces_forward_and_backward_as_one_graph(ranks, split):
    run_ranks(ranks, compiled, split)


def test_inference_uses_one_gemm_for_qkv_unless_a_projection_is_hooked_or_rebound():
    attention, weights, x = build()

    def gemms():
        with torch.no_grad(), torch.profiler.profile() as profile:
            out = attention(x, POSITIONS)
        close(out, formulas.grouped_query(weights, x, POSITIONS, formulas.causal(9), 8))
        return sum(event.name == "aten::linear" for event in profile.events())

    assert gemms() == 2
    with attention.k_proj.register_forward_hook(lambda *_: None):
        assert gemms() == 4
    weights["k_proj.weight"] = attention.k_proj.weight.data = torch.randn(16, 32).double()
    assert gemms() == 4


def test_a_rope_of_the_users_own_is_called_with_and_without_a_sharded_cache():
    class Doubled(nn.Module):
        def forward(self, q, k, positions):
            return formulas.rotate(q, 2 * positions) / 3, formulas.rotate(k, 2 * positions), 3.0

    attention, weights, x = build()
    attention.rope = Doubled()
    expected = formulas.grouped_query(weights, x, 2 * POSITIONS, formulas.causal(9), 8)
    for cache in (None, tpa.ShardedCache(attention, 9, 2)):
        close(attention(x, POSITIONS, cache), expected)


def test_a_bare_config_gives_the_documented_attributes_and_state():
    attention = tpa.GroupedQueryAttention(PretrainedConfig(hidden_size=64, num_attention_heads=4))
    assert attention.num_heads == attention.num_kv_heads == 4
    assert attention.head_dim == 16
    assert attention.num_groups == 1
    assert list(attention.state_dict()) == [f"{name}_proj.weight" for name in "qkvo"]
    uneven = PretrainedConfig(hidden_size=64, num_attention_heads=4, num_key_value_heads=3)
    with pytest.raises(ValueError, match="no multiple"):
        tpa.GroupedQueryAttention(uneven)


def test_wrong_shapes_are_refused_with_the_expected_one():
    attention, _, x = build()
    with pytest.raises(ValueError, match=r"position_ids has shape \(1, 8\).*\(2, 9\)"):
        attention(x, POSITIONS[:, 1:])
    with pytest.raises(ValueError, match=r"causal_mask has shape \(1, 2, 9, 9\).*\(2, 6, 9, 9\)"):
        attention(x, POSITIONS, causal_mask=torch.ones(1, 2, 9, 9))
    with pytest.raises(ValueError, match=r"expected \(batch, length, 32\)"):
        attention(x[0], POSITIONS)


def differing_inputs(mesh):
    attention, _, x = build(mesh)
    with pytest.raises(ValueError, match="ranks disagree on x"):
        attention(x + mesh.rank, POSITIONS)
    attention(x, POSITIONS)
    attention(x * (1 + 1e-12 * mesh.rank), POSITIONS)  # two GPUs may round differently
    mesh.check = True
    with pytest.raises(ValueError, match="ranks disagree on x"):
        attention(x * (1 + 1e-12 * mesh.rank), POSITIONS)
    with pytest.raises(ValueError, match="ranks disagree on position_ids"):
        attention.eval()(x, POSITIONS + mesh.rank)


def test_ranks_compare_their_inputs_up_to_rounding_or_on_request_bit_for_bit():
    run_ranks(2, differing_inputs)


def as_configured(mesh, target):
    layers = [("llama", 0), ("mistral", 0), ("gemma2", 0), ("gemma2", 1), ("granite", 0)]
    for family, index in layers:
        model = tiny_model(family)
        theirs = model.model.layers[index].self_attn
        types = getattr(model.config, "layer_types", [None])
        seen = {}
        theirs.register_forward_hook(
            lambda _, a, k, out, seen=seen: seen.update(k, out=out[0]), with_kwargs=True
        )
        model(tokens(2, 9))
        attention = tpa.GroupedQueryAttention(model.config, mesh=mesh, layer_type=types[index])
        tpa.load_full_state_dict(target.put(attention), theirs.state_dict())
        x = target.put(seen["hidden_states"])
        close(attention(x, POSITIONS).cpu(), seen["out"], 1e-4)
        for cache in (DynamicCache(), tpa.ShardedCache(attention, 9, 2)):
            steps = [
                attention(x[:, span], POSITIONS[:, span], cache)
                for span in (slice(7), slice(7, 8), slice(8, 9))
            ]
            close(torch.cat(steps, 1).cpu(), seen["out"], 1e-4)


@cases("ranks", [2, 3], gpu_float32=[1])
def test_a_configs_window_biases_softcap_and_scale_are_those_of_the_models_own_attention(
    target, ranks
):
    target.run(ranks, as_configured)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clip_qkv": 8.0}, "clip_qkv=8.0"),
        ({"is_causal": False}, "is_causal=False"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"layer_types": ["chunked_attention"] * 2}, "not chunked_attention"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "pass layer_type"),
    ],
)
def test_what_else_in_a_config_changes_attention_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        tpa.GroupedQueryAttention(tiny_config(**changes))


def without_biases(mesh, folder):
    old = tpa.GroupedQueryAttention(tiny_config(attention_bias=False), mesh=mesh)
    x = torch.randn(2, 9, 36)
    optimizer = torch.optim.AdamW(old.parameters())
    old(x, POSITIONS).sum().backward()
    optimizer.step()
    tpa.save_checkpoint(folder, old, optimizer)
    for load in (
        lambda new, _: tpa.load_full_state_dict(new, tpa.full_state_dict(old)),
        lambda new, _: new.load_state_dict(old.state_dict()),
        lambda new, optimizer: tpa.load_checkpoint(folder, new, optimizer),
    ):
        new = tpa.GroupedQueryAttention(tiny_config(attention_bias=True), mesh=mesh)
        new.o_proj.bias.data.fill_(1)
        resumed = torch.optim.AdamW(new.parameters())
        load(new, resumed)
        close(new(x, POSITIONS), old(x, POSITIONS))
    close(resumed.state[new.o_proj.weight], optimizer.state[old.o_proj.weight])


def test_weights_that_were_stored_without_biases_load_with_zeros(tmp_path):
    run_ranks(3, without_biases, tmp_path)
