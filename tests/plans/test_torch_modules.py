"""torch's own attention and transformer layers need no plan."""

import copy
import itertools

import pytest
import torch
from torch import nn

import tp_attention as tpa
from tests.models import close, gradients
from tests.ranks import run_ranks
from tests.targets import cases

HEADS = 5
WIDTH = 40
ROWS, QUERIES, KEYS = 2, 4, 6
SETTINGS = [
    {},
    {"batch_first": True, "bias": False},
    {"kdim": 7, "vdim": 9, "batch_first": True},
    {"add_bias_kv": True, "add_zero_attn": True},
]


def perturbed(module):
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module.double()


def masks(rows):
    hidden = torch.rand(QUERIES, KEYS) < 0.3
    hidden[:, 0] = False
    padding = torch.arange(KEYS) >= torch.tensor([[KEYS], [3]])[-rows:]
    causal = torch.ones(QUERIES, KEYS, dtype=torch.bool).triu(1)
    by_head = torch.randn(rows * HEADS, QUERIES, KEYS, dtype=torch.float64)
    return [
        {},
        {"attn_mask": hidden, "key_padding_mask": padding},
        {"attn_mask": by_head, "key_padding_mask": torch.randn(rows, KEYS, dtype=torch.float64)},
        {"attn_mask": by_head[0]},
        {"attn_mask": causal, "is_causal": True},
    ]


def attended(module, inputs, gradients_of, **options):
    """Return both outputs, and the gradients of all that takes one, masks included."""
    inputs = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
    module.zero_grad()
    out, weights = module(**inputs, **options)
    found = {"out": out} if weights is None else {"out": out, "weights": weights}
    sum(x.sin().sum() for x in found.values()).backward()
    found |= {name: x.grad for name, x in inputs.items() if x.grad is not None}
    return found | gradients_of(module)


def every_call(mesh, target, settings):
    reference = perturbed(nn.MultiheadAttention(WIDTH, HEADS, **settings))
    module = tpa.parallelize(target.put(copy.deepcopy(reference)), mesh)
    assert module.out_proj.weight.shape[1] < WIDTH
    assert module.state_dict().keys() == reference.state_dict().keys()
    sizes = {
        "query": (QUERIES, WIDTH),
        "key": (KEYS, reference.kdim),
        "value": (KEYS, reference.vdim),
    }
    ways = [{}, {"average_attn_weights": False}, {"need_weights": False}]
    for is_batched in (True, False):
        for given, way in itertools.product(masks(ROWS if is_batched else 1), ways):
            inputs = {name: torch.randn(ROWS, *size).double() for name, size in sizes.items()}
            for name, x in inputs.items():
                if not is_batched:
                    inputs[name] = x[0]
                elif not reference.batch_first:
                    inputs[name] = x.transpose(0, 1)
            inputs |= {name: x for name, x in given.items() if name != "is_causal"}
            if not is_batched and "key_padding_mask" in inputs:
                inputs["key_padding_mask"] = inputs["key_padding_mask"][0]
            options = way | {"is_causal": "is_causal" in given}

            def expected(dtype, inputs=inputs, options=options):
                rounded = {
                    name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()
                }
                return attended(copy.deepcopy(reference).to(dtype), rounded, gradients, **options)

            actual = attended(module, target.put(inputs), tpa.full_gradients, **options)
            target.check(actual, expected)


@cases("ranks index", [(2, 0), (3, 1), (5, 2), (3, 3)], gpu=[(2, 1)])
def test_multihead_attention_keeps_its_signature_and_its_masks(target, ranks, index):
    target.run(ranks, every_call, SETTINGS[index])


def transformer(mesh, norm_first, batch_first):
    options = {"norm_first": norm_first, "batch_first": batch_first, "dropout": 0.0}
    reference = perturbed(nn.Transformer(24, 4, 2, 2, 35, **options)).float()
    model = tpa.parallelize(copy.deepcopy(reference), mesh)
    assert len(model.decoder.layers[1].linear1.weight) <= 12
    source, target = torch.randn(2, 6, 24), torch.randn(2, 5, 24)
    if not batch_first:
        source, target = source.transpose(0, 1), target.transpose(0, 1)
    # Without a mask for the memory, the decoder reads what the encoder leaves at its padding.
    masks = {
        "src_key_padding_mask": torch.arange(6) >= torch.tensor([[5], [3]]),
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(5),
    }
    for each in (model, reference):
        each(source, target, **masks).sin().sum().backward()
    close(tpa.full_gradients(model), gradients(reference), 1e-4)
    with torch.no_grad():  # where torch takes its fused path
        close(model.eval()(source, target, **masks), reference.eval()(source, target, **masks))
        close(model(source, target), reference(source, target))


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize(("norm_first", "batch_first"), [(False, True), (True, False)])
def test_a_transformer_equals_torchs_in_training_and_on_its_fused_path(norm_first, batch_first):
    run_ranks(3, transformer, norm_first, batch_first)


class NormedLayer(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return self.linear2(self.linear1(x).softmax(-1))


def unusual_layers(mesh):
    x = torch.randn(2, 5, 8)
    for reference in (
        NormedLayer(8, 2, 6, batch_first=True),
        nn.TransformerEncoderLayer(8, 2, 6, activation=nn.Softmax(-1), batch_first=True),
        nn.TransformerEncoderLayer(8, 2, 6, activation=nn.PReLU(), batch_first=True),
    ):
        layer = tpa.parallelize(copy.deepcopy(reference), mesh)
        assert layer.linear1.weight.shape == (6, 8)
        assert layer.self_attn.in_proj_weight.shape == (12, 8)
        close(layer.eval()(x), reference.eval()(x))
    with pytest.raises(ValueError, match="2 ranks exceed the 1 query heads"):
        tpa.parallelize(nn.MultiheadAttention(8, 1), mesh)
    with pytest.raises(RuntimeError, match=r"attn_mask has shape \(2, 5, 5\)"):
        layer(x, torch.zeros(2, 5, 5))


def test_an_mlp_that_may_mix_its_features_stays_whole():
    run_ranks(2, unusual_layers)


def dropped(mesh):
    layer = tpa.parallelize(nn.TransformerEncoderLayer(8, 2, 64, 0.5, batch_first=True), mesh)
    x = torch.randn(2, 9, 8)
    _, weights = layer.self_attn(x, x, x, average_attn_weights=False)
    assert not torch.equal(weights[:, 0] == 0, weights[:, 1] == 0)
    return layer(x).detach()


def test_dropout_differs_by_head_and_leaves_the_ranks_alike():
    assert torch.equal(*run_ranks(2, dropped))
