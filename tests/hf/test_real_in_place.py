"""Published encoders, encoder-decoders and GPT-2, against transformers on one process."""

import pytest
import torch
import transformers

import tp_attention as tpa
from tests.hf.test_sweep import FLOAT32
from tests.models import close, gradients
from tests.ranks import run_ranks
from tp_attention.parallel.saving.whole import shares_of
from tp_attention.parallel.sharding.inventory import entries

pytestmark = pytest.mark.slow
GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"
VIT = "google/vit-base-patch16-224"
TEXTS = ["translate English to German: The house is small.", "The capital of France is"]


def inputs_for(name):
    generator = torch.Generator().manual_seed(0)
    if name == VIT:
        pixels = torch.rand(1, 3, 224, 224, generator=generator) * 2 - 1
        return {"pixel_values": pixels, "labels": torch.tensor([7])}
    if name == WHISPER:
        tone = torch.sin(torch.arange(32000) * 0.2) + 0.1 * torch.randn(32000, generator=generator)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        features = extractor(tone.numpy(), sampling_rate=16000, return_tensors="pt")
        return dict(features) | {"labels": torch.tensor([[50259, 50359, 50363, 2425, 13]])}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if name == GPT2:
        tokenizer.pad_token = tokenizer.eos_token
        tokenizer.padding_side = "left"
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    follows_text = batch["attention_mask"].cumsum(1) > 1
    return batch | {"labels": batch["input_ids"].where(follows_text, -100)}


def outcome(model, inputs):
    """Return the logits and the loss, and the tokens of a greedy and of a beam search."""
    out = model(**inputs)
    out.loss.backward()
    prompt = {key: x for key, x in inputs.items() if key != "labels"}
    texts = []
    if model.can_generate():
        for beams in (1, 3):
            texts.append(model.generate(**prompt, max_new_tokens=8, num_beams=beams).tolist())
    logits = out.logits[inputs["labels"] != -100]
    return {"logits": logits.detach(), "loss": out.loss.detach()}, texts


@pytest.fixture(scope="module", params=[GPT2, BERT, T5, WHISPER, VIT])
def expected(request, tmp_path_factory):
    """A model's name, and a file with its inputs and all that transformers makes of them."""
    name = request.param
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model = kind.from_pretrained(name, dtype=torch.float32)
    inputs = inputs_for(name)
    path = tmp_path_factory.mktemp("real") / "expected.pt"
    torch.save([inputs, *outcome(model, inputs), gradients(model)], path)
    yield name, path
    path.unlink()


def compare(mesh, name, path):
    inputs, outputs, texts, whole_gradients = torch.load(path, mmap=True)
    model = tpa.from_pretrained(name, mesh, torch.float32)
    found, found_texts = outcome(model, inputs)
    FLOAT32.check(found, lambda _: outputs)
    assert found_texts == texts

    weights = entries(model, buffers=False, ties=False)
    own = {entry.name: entry.tensor.grad for entry in weights if entry.tensor.grad is not None}
    assert own.keys() == whole_gradients.keys()
    shares = {
        entry.name: next(shares_of([entry], whole_gradients[entry.name]))[1]
        for entry in weights
        if entry.name in own
    }
    FLOAT32.check(own, lambda _: shares)

    cut = [entry for entry in weights if entry.shard and len(entry.shape) > 1]
    whole = sum(torch.Size(entry.shape).numel() for entry in cut)
    return sum(entry.tensor.numel() for entry in cut) / whole * mesh.tp_size


@pytest.mark.parametrize(
    "ranks", [3, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (2, 5))]
)
def test_a_checkpoint_gives_transformers_outputs_gradients_and_tokens(expected, ranks):
    shares = run_ranks(ranks, compare, *expected)
    is_lopsided = expected[0] == WHISPER and ranks == 5  # one rank gets two of its six heads
    assert max(shares) <= (1.15 if is_lopsided else 1.1), shares


def piped(mesh):
    for task, name, text in [
        ("fill-mask", BERT, "Paris is the [MASK] of France."),
        (
            "text-classification",
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "Fine",
        ),
    ]:
        ours = transformers.pipeline(task, tpa.from_pretrained(name, mesh), tokenizer=name)
        found, theirs = ours(text)[0], transformers.pipeline(task, name)(text)[0]
        close(torch.tensor(found.pop("score")), torch.tensor(theirs.pop("score")))
        assert found == theirs
    options = {"max_new_tokens": 6, "do_sample": False}
    ours = transformers.pipeline("text-generation", tpa.from_pretrained(GPT2, mesh), tokenizer=GPT2)
    theirs = transformers.pipeline("text-generation", GPT2)
    assert ours(TEXTS[1], **options) == theirs(TEXTS[1], **options)


def test_pipelines_take_a_sharded_model():
    run_ranks(2, piped)
