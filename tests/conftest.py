import pytest
import torch
import transformers

from tests.models import SMOL, tiny_model

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def folder(tmp_path_factory, tokenizer):
    """A small model, with a sliding layer and a real tokenizer."""
    path = tmp_path_factory.mktemp("model")
    tiny_model("qwen3", vocab_size=len(tokenizer), tie_word_embeddings=True).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path
