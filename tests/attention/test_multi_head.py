import copy
import itertools
import math
from functools import partial
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.models.t5.modeling_t5 import T5Attention

import tp_attention as tpa
from tests.attention import formulas
from tests.models import cast, close
from tests.ranks import run_ranks, traced
from tests.targets import CPU, cases, slow_unless
from tp_attention.attention.core import attend as core

D = 4
# For 5 to 7 heads, from the ALiBi paper's rule.
SLOPES = [2.0**-power for power in (2, 4, 6, 8, 1, 3, 5)]


class Mixing(nn.Module):
    """A user's own: learned, across heads, and across queries through `query`."""

    injection_point = "scores"

    def __init__(self, heads):
        super().__init__()
        self.mix = nn.Linear(heads, heads)

    def apply_to_scores(self, scores, q_len, k_len, q_offset=0, query=None):
        assert scores.shape[2:] == (q_len, k_len)
        scores += query.sum(1, keepdim=True)[..., :1] * torch.arange(k_len).to(scores) / 9
        return torch.einsum("gh,bhqk->bgqk", self.mix.weight, scores) + self.mix.bias[:, None, None]


class PerHead:
    """A user's own that is no module at all."""

    injection_point = "qk"

    def apply_to_qk(self, q, k, q_offset=0, k_offset=0):
        gains = torch.arange(q.shape[1]).to(q)[:, None, None] / 3
        positions = torch.arange(q_offset, q_offset + q.shape[2]).to(q)
        return q * gains + positions[:, None] / 9, k.flip(1)


class Local(tpa.PositionalEncoding):
    injection_point = "scores"

    def __init__(self, heads):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(heads, 1, 1))

    @tpa.on_local_heads
    def apply_to_scores(self, scores, q_len, k_len, q_offset=0, query=None, heads=None):
        return scores * self.gain[heads.start : heads.stop]


class Halved(tpa.ALiBiPE):
    def apply_to_scores(self, scores, *args, **kwargs):
        return super().apply_to_scores(scores, *args, **kwargs) / 2


ENCODINGS = {
    "none": lambda heads: None,
    "sinusoidal": lambda heads: tpa.SinusoidalPE(heads * D),
    "rotary": lambda heads: tpa.RotaryPE(2, base=50),
    "alibi": tpa.ALiBiPE,
    "shaw": lambda heads: tpa.RelativePE(D, 4),
    "t5": lambda heads: tpa.T5RelativeBias(heads, 8, 7),
    "t5 causal": lambda heads: tpa.T5RelativeBias(heads, 4, 7, bidirectional=False),
    "mixing": Mixing,
    "per head": lambda heads: PerHead(),
    "local": Local,
    "subclass": Halved,
}


def with_head_dim(mask):
    return mask[:, None] if mask.ndim == 3 else mask


def formula(name, w, query, key, value, mask, offset=0):
    def linear(x, layer):
        return x @ w[f"{layer}.weight"].T + w[f"{layer}.bias"]

    q = linear(query, "q_proj").unflatten(2, (-1, D)).transpose(1, 2)
    k = linear(key, "k_proj").unflatten(2, (-1, D)).transpose(1, 2)
    v = linear(value, "v_proj").unflatten(2, (-1, D)).transpose(1, 2)
    rows = torch.arange(q.shape[2]) + offset
    columns = torch.arange(k.shape[2])
    distance = columns - rows[:, None]
    if name == "rotary":
        q = formulas.rotate(q, rows, 50, 2)
        k = formulas.rotate(k, columns, 50, 2)
    if name == "per head":
        q, k = PerHead().apply_to_qk(q, k, offset)

    scores = q @ k.mT / math.sqrt(D)
    if name in ("alibi", "subclass"):
        slopes = torch.tensor(SLOPES[: q.shape[1]]).to(q)
        scores = scores - slopes[:, None, None] * distance.abs()
    if name == "subclass":
        scores = scores / 2
    if name == "shaw":
        embeddings = w["pe.embedding.weight"][distance.clamp(-3, 3) + 3]
        scores = scores + torch.einsum("bhqd,qkd->bhqk", q, embeddings) / 2
    if name.startswith("t5"):
        bidirectional = name == "t5"
        count = 8 if bidirectional else 4
        buckets = T5Attention._relative_position_bucket(distance, bidirectional, count, 7)
        scores = scores + w["pe.embedding.weight"][buckets].permute(2, 0, 1)
    if name == "mixing":
        scores = scores + q.sum(1, keepdim=True)[..., :1] * columns.to(q) / 9
        scores = linear(scores.movedim(1, 3), "pe.mix").movedim(3, 1)
    if name == "local":
        scores = scores * w["pe.gain"]

    if mask is not None:
        mask = with_head_dim(mask) != 0
    return linear(formulas.weigh(scores, mask, v).transpose(1, 2).flatten(2), "out_proj")


def build(mesh, name, heads, dropout=0.0):
    pe = ENCODINGS[name](heads)
    attention = tpa.MultiHeadAttention(heads * D, heads, dropout, pe=pe, mesh=mesh).double()
    return attention, formulas.leaves(tpa.full_state_dict(attention))


def assert_same(attention, weights, inputs, out, expected, target=CPU):
    """`inputs` are the leaves of `out`, by name. `expected` takes a dict of them and weights."""
    attention.zero_grad()
    for x in inputs.values():
        x.grad = None
    out.sin().sum().backward()
    input_gradients = {name: x.grad for name, x in inputs.items()}
    found = {"out": out} | input_gradients | tpa.full_gradients(attention)
    tensors = weights | {name: x.detach().cpu().double() for name, x in inputs.items()}
    target.check(found, partial(formulas.with_gradients, expected, tensors))


def on(name, names, mask, offset=0):
    return lambda tensors: formula(name, tensors, *(tensors[each] for each in names), mask, offset)


def in_steps(attention, x, mask, memory):
    """Attend from 3, 2 and 1 tokens to a projected `memory`, or else to a growing cache."""
    cache = {}
    outs = []
    for start, stop in ((0, 3), (3, 5), (5, 6)):
        part = x[:, start:stop]
        seen = mask[:, :, start:stop]
        if memory is None:
            outs.append(attention(part, part, part, seen[..., :stop], cache, start))
        else:
            outs.append(attention(part, *memory, seen, None, start))
    return torch.cat(outs, 1)


@mock.patch.object(core, "BLOCK", 4)  # so that biases are built in tiles
def every_combination(mesh, target, heads):
    own_heads = tpa.plan_heads(heads, heads, mesh.tp_size)[mesh.rank].q
    for name, cross in itertools.product(ENCODINGS, (False, True)):
        attention, weights = build(mesh, name, heads)
        assert len(attention.k_proj.weight) == D * len(own_heads)
        target.put(attention)
        x, y, z = (
            target.put(torch.randn(2, length, heads * D).double()).requires_grad_()
            for length in (6, 9, 9)
        )
        inputs = {"x": x, "y": y, "z": z} if cross else {"x": x}
        names = "xyz" if cross else "xxx"
        keys = 9 if cross else 6
        fully_masked = torch.rand(2, 6, keys) > 0.3
        fully_masked[:, 2] = False  # this query sees no key
        per_head = (torch.rand(2, heads, 6, keys) > 0.3).double()
        for mask in (None, fully_masked, fully_masked[:, :1].long(), per_head, per_head[0, 0]):
            out = attention(*(inputs[each] for each in names), mask, None, 2)
            assert_same(attention, weights, inputs, out, on(name, names, mask, 2), target)

            whole = torch.ones(2, heads, 6, keys)
            if mask is not None:
                whole = whole * with_head_dim(mask)
            if cross:
                out = in_steps(attention, x, whole, attention.project_memory(y, z))
            else:
                whole = whole * formulas.causal(6)
                out = in_steps(attention, x, whole, memory=None)
            assert_same(attention, weights, inputs, out, on(name, names, whole), target)


@cases(
    "ranks heads",
    slow_unless([(1, 6), (3, 7)], itertools.product([1, 2, 3, 4], [6, 7])),
    gpu=[(1, 7)],
)
def test_every_encoding_mask_and_cache_matches_the_formula(target, ranks, heads):
    target.run(ranks, every_combination, heads)


def split_by_tokens(mesh):
    for name in ("t5", "mixing"):
        attention, weights = build(None, name, 7)
        tpa.parallelize(attention, mesh, sequence_parallel=True)
        x, y = (torch.randn(2, length, 7 * D).double().requires_grad_() for length in (5, 7))
        query, memory = (tpa.parallel.split_sequence(each, mesh) for each in (x, y))
        part = attention(query, memory, memory, lengths=(5, 7))
        out = tpa.parallel.gather_sequence(part, mesh, 5)
        assert_same(attention, weights, {"x": x, "y": y}, out, on(name, "xyy", None))
    with pytest.raises(ValueError, match="lengths="):
        attention(query, query, query)


def test_sequence_parallelism_works_at_any_lengths():
    run_ranks(3, split_by_tokens)


def compiled(mesh):
    attention, weights = build(mesh, "alibi", 7)
    x = torch.randn(2, 5, 7 * D).double().requires_grad_()
    whole = torch.compile(attention, fullgraph=True, backend="aot_eager")
    assert_same(attention, weights, {"x": x}, whole(x, x, x), on("alibi", "xxx", None))


def test_compile_traces_it_as_one_graph():
    run_ranks(2, compiled)


def count_collectives(mesh):
    counts = {}
    for name in ("none", "rotary", "alibi", "shaw", "t5", "local"):
        x = torch.randn(2, 5, 6 * D).double().requires_grad_()
        attention = build(mesh, name, 6)[0]
        with traced() as calls:
            attention(x, x, x).sum().backward()
        counts[name] = [call[0] for call in calls]
    return counts


def test_self_attention_costs_one_all_reduce_each_way_and_one_for_a_learned_table():
    for name, calls in run_ranks(2, count_collectives)[0].items():
        assert calls == ["all_reduce"] * (2 if name in ("none", "rotary", "alibi") else 3)


def against_torch(mesh):
    theirs = nn.MultiheadAttention(28, 7, batch_first=True).double()
    nn.init.normal_(theirs.in_proj_bias)
    state = {f"out_proj.{kind}": value for kind, value in theirs.out_proj.named_parameters()}
    for kind in ("weight", "bias"):
        state |= {
            f"{n}_proj.{kind}": x
            for n, x in zip("qkv", getattr(theirs, f"in_proj_{kind}").chunk(3), strict=True)
        }
    ours = tpa.MultiHeadAttention(28, 7, mesh=mesh).double().eval()
    tpa.load_full_state_dict(ours, state)
    x = torch.randn(2, 5, 28).double()
    y = torch.randn(2, 8, 28).double()
    real = torch.arange(8) < torch.tensor([[8], [3]])
    close(ours(x, y, y, real[:, None]), theirs(x, y, y, key_padding_mask=~real)[0])


def test_it_matches_torchs_module_on_the_same_weights():
    run_ranks(3, against_torch)


def whisper_calls():
    """The weights, inputs and output of the first decoder layer's self- and cross-attention."""
    model = transformers.WhisperModel.from_pretrained(
        "openai/whisper-tiny", attn_implementation="eager"
    )
    layer = model.decoder.layers[0]
    x = torch.randn(2, 9, 384)
    memory = torch.randn(2, 30, 384)
    no_bias = {"k_proj.bias": torch.zeros(384)}
    return [
        (layer.self_attn.state_dict() | no_bias, x, x, layer.self_attn(x)[0]),
        (layer.encoder_attn.state_dict() | no_bias, x, memory, layer.encoder_attn(x, memory)[0]),
    ]


def t5_call():
    """The weights, input and output of the first encoder layer's attention."""
    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    theirs = model.encoder.block[0].layer[0].SelfAttention
    names = {
        "q": "q_proj",
        "k": "k_proj",
        "v": "v_proj",
        "o": "out_proj",
        "relative_attention_bias": "pe.embedding",
    }
    state = {f"{new}.weight": getattr(theirs, old).weight.clone() for old, new in names.items()}
    x = torch.randn(1, 200, 512).double() / 10
    return state, x, theirs.double()(x)[0]


@torch.no_grad()
def real_layers(mesh, path):
    calls = torch.load(path)
    for state, x, source, expected in calls["whisper"]:
        ours = tpa.MultiHeadAttention(384, 6, mesh=mesh).eval()
        tpa.load_full_state_dict(ours, state)
        close(ours(x, source, source), expected)

    state, x, expected = calls["t5"]
    pe = tpa.T5RelativeBias(8, 32, 128, True)
    ours = tpa.MultiHeadAttention(512, 8, bias=False, pe=pe, mesh=mesh).eval()
    ours.scale = 1.0
    tpa.load_full_state_dict(ours, state)
    # T5's softmax may be in float32 even in a float64 model.
    close(ours.double()(x, x, x).float(), expected.float())


@torch.no_grad()
def test_it_reproduces_layers_of_whisper_and_t5(tmp_path):
    path = tmp_path / "calls.pt"
    torch.save({"whisper": whisper_calls(), "t5": t5_call()}, path)
    run_ranks(4, real_layers, path)


@torch.no_grad()
def test_the_cache_grows_in_place_and_survives_reordering_trimming_and_forking():
    attention, weights = build(None, "rotary", 6)
    x = torch.randn(2, 300, 6 * D).double()

    def step(cache, x, position):
        token = x[:, position : position + 1]
        so_far = x[:, : position + 1]
        out = attention(token, token, token, kv_cache=cache, position_offset=position)
        close(out, formula("rotary", weights, token, so_far, so_far, None, position))

    cache = {}
    buffers = []
    for position in range(200):
        step(cache, x, position)
        buffers.append(cache["k"])
    assert len({k.data_ptr() for k in buffers}) < 8
    assert cache.keys() == {"k", "v"}

    fork = dict(cache)
    other = torch.cat([x[:, :200], -x[:, 200:]], 1)
    step(cache, x, 200)
    step(fork, other, 200)
    step(cache, x, 201)
    step(copy.deepcopy(fork), other, 201)

    trimmed = {name: states[:, :, :50] for name, states in cache.items()}
    step(trimmed, torch.cat([x[:, :50], -x[:, 50:]], 1), 50)
    step(cache, x, 202)
    step({name: states[[1, 0]] for name, states in cache.items()}, x[[1, 0]], 203)


def dropped(mesh, name):
    attention, _ = build(mesh, name, 6, dropout=0.5)
    x = torch.randn(1, 40, 6 * D).double()
    # All values are 1 and all scores equal, so a head's output is the sum of its weights.
    attention.v_proj.weight.data.zero_()
    attention.v_proj.bias.data.fill_(1)
    attention.q_proj.weight.data.zero_()
    attention.q_proj.bias.data.zero_()
    sums = []
    attention.out_proj.register_forward_pre_hook(lambda _, args: sums.append(args[0].detach()))
    attention(x, x, x)
    attention.dropout.p = 0.0
    attention(x, x, x)
    return sums


@pytest.mark.parametrize("name", ["none", "local"])
def test_dropout_is_on_the_probabilities_differs_by_rank_and_is_read_at_each_call(name):
    (first, without), _ = run_ranks(2, dropped, name)
    close(first * 20, (first * 20).round())  # each of 40 equal weights is dropped or doubled
    close(without, torch.ones_like(without))
    assert abs(first.mean() - 1) < 0.1 and not torch.equal(*first.chunk(2, 2))


def test_safetensors_saves_and_loads_an_unsharded_module_whose_state_dict_still_aliases_it(
    tmp_path,
):
    saved = tpa.MultiHeadAttention(8, 2).eval()
    loaded = tpa.MultiHeadAttention(8, 2).eval()
    x = torch.randn(1, 3, 8)
    safetensors.torch.save_model(saved, tmp_path / "file")
    safetensors.torch.load_model(loaded, tmp_path / "file")
    with torch.no_grad():
        assert torch.equal(loaded(x, x, x), saved(x, x, x))
    assert len(safetensors.torch.load_file(tmp_path / "file")) == 8
    loaded.state_dict()["k_proj.weight"].zero_()
    assert not loaded.k_proj.weight.any()
    assert loaded.q_proj.weight.all()
    assert loaded.v_proj.weight.all()


@cases("", [], gpu=[()])
def test_embedding_encodings_give_the_same_on_any_device(target):
    for pe in (tpa.SinusoidalPE(8), tpa.LearnedPE(8, 9)):
        x = torch.randn(2, 5, 8)
        placed = target.put(copy.deepcopy(pe))
        target.check(
            placed(target.put(x), 3),
            lambda dtype, pe=pe, x=x: cast(pe, dtype)(x.to(dtype or x.dtype), 3),
        )


def test_embedding_encodings_honour_their_offset():
    x = torch.zeros(1, 5, 7).double()
    angles = torch.arange(5.0).double()[:, None] / 10000 ** (torch.arange(7).double() // 2 * 2 / 7)
    close(
        tpa.SinusoidalPE(7).apply_to_embedding(x)[0],
        torch.where(torch.arange(7) % 2 == 0, angles.sin(), angles.cos()),
    )
    for pe in (tpa.SinusoidalPE(7), tpa.LearnedPE(7, 5).double()):
        close(pe(x[:, 3:], 3), pe(x)[:, 3:])
    with pytest.raises(ValueError, match="max_seq_len=5"):
        pe(x, 1)


def test_mistakes_are_named_and_leave_the_cache_alone():
    attention = tpa.MultiHeadAttention(8, 2)
    x = torch.randn(2, 3, 8)
    cache = {}
    for call, message in [
        (lambda: tpa.MultiHeadAttention(8, 3), "does not divide"),
        (lambda: tpa.MultiHeadAttention(8, 2, pe=object()), "injection_point"),
        (lambda: tpa.MultiHeadAttention(8, 2, pe=tpa.ALiBiPE(4))(x, x, x), "built for 4 heads"),
        (
            lambda: attention(x, x, x, torch.ones(2, 3, 4), cache),
            r"mask has shape \(2, 3, 4\).*\(2, 2, 3, 3\)",
        ),
        (lambda: attention(x, x, x[:, 1:], None, cache), "one key length"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not cache


def torchs_masks(mesh, target):
    attention = target.put(tpa.MultiHeadAttention(24, 6, 0.0, mesh=mesh))
    x = torch.randn(2, 5, 24)
    state = tpa.full_state_dict(attention)
    theirs = nn.MultiheadAttention(24, 6, batch_first=True)
    fused = {
        f"in_proj_{kind}": torch.cat([state[f"{name}_proj.{kind}"] for name in "qkv"])
        for kind in ("weight", "bias")
    }
    out_proj = {name: each for name, each in state.items() if name.startswith("out")}
    theirs.load_state_dict(fused | out_proj)
    ours = target.put(x)
    causal = nn.Transformer.generate_square_subsequent_mask(5)
    learned = (causal - torch.rand(5, 5)).requires_grad_()
    for mask in (causal, causal.clamp(min=-1e9), torch.zeros(5, 5), learned):
        found = attention(ours, ours, ours, mask).cpu()
        expected = theirs(x, x, x, attn_mask=mask)[0]
        close(found, expected, 1e-4)
    close(*(torch.autograd.grad(out.sin().sum(), learned)[0] for out in (found, expected)), 1e-4)
    with torch.no_grad():
        found = attention(ours[:, :1], ours, ours, causal[2:3].cpu()).cpu()
        close(found, theirs(x[:, :1], x, x, attn_mask=causal[2:3])[0], 1e-4)

    future = torch.ones(5, 5).triu(1).bool()
    padding = torch.arange(5) >= torch.tensor([5, 3])[:, None, None]
    distant_past = torch.ones(5, 5).tril(-3).bool()
    for mask in (future, future.float(), future | padding, future | distant_past):
        with pytest.raises(ValueError, match=r"only the tokens after it.*~mask"):
            attention(ours, ours, ours, mask)
    with pytest.raises(ValueError, match="only the tokens after it"):
        attention(ours[:, 3:], ours, ours, future[3:])
    with pytest.raises(ValueError, match="both positive and negative"):
        attention(ours, ours, ours, causal + 1)
    for mask in (
        ~future,
        future.logical_not().T,
        ~torch.eye(5).bool(),
        ~padding,
        (torch.arange(5) > 0).expand(5, 5),
    ):
        close(attention(ours, ours, ours, mask), attention(ours, ours, ours, mask.float().log()))


@cases("ranks", [2, 3], gpu_float32=[1])
def test_torchs_additive_mask_is_added_and_its_boolean_one_is_refused(target, ranks):
    target.run(ranks, torchs_masks)


def test_a_compiled_graph_reads_both_kinds_of_float_mask_without_the_host():
    attention = tpa.MultiHeadAttention(8, 2, 0.0)
    x = torch.randn(1, 4, 8)
    seen = torch.ones(4, 4).tril()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    for mask in (seen, seen.log()):
        close(compiled(x, x, x, mask), attention(x, x, x, seen.bool()))
    with pytest.raises(RuntimeError, match="only the tokens after it"):
        compiled(x, x, x, 1 - seen)
