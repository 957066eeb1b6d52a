import os
import tempfile

import pytest
import tokenizers
import torch
import transformers

from tests.models import SMOL, tiny_model
from tp_attention.kernels import measure

# No test depends on a timing, or on the verdicts that this machine has kept.
measure.speedup = lambda *_: 1.0
_verdicts = tempfile.TemporaryDirectory()
os.environ["TP_ATTENTION_CACHE"] = _verdicts.name
torch.set_num_threads(1)
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true"
)  # TRL and MLflow report their use
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def pytest_addoption(parser):
    parser.addoption(
        "--rehearse", action="store_true", help="run the gpu cases on the CPU, to check the cases"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        item.config.getoption("rehearse") or torch.cuda.is_available()
    ):
        pytest.skip("needs a GPU")


@pytest.fixture
def target(request):
    rehearsed = request.param.device == "cuda" and request.config.getoption("rehearse")
    return request.param.rehearsal() if rehearsed else request.param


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


@pytest.fixture(scope="session")
def offline_folder(tmp_path_factory):
    """The same with a token for each byte, which needs no network."""
    path, level = tmp_path_factory.mktemp("offline"), tokenizers.pre_tokenizers.ByteLevel
    names = ["</s>", "<s>", *sorted(level.alphabet())]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: index for index, name in enumerate(names)}, [])
    )
    backend.pre_tokenizer, backend.decoder = (
        level(add_prefix_space=False),
        tokenizers.decoders.ByteLevel(),
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(path)
    tiny_model("qwen3", vocab_size=len(names), tie_word_embeddings=True).save_pretrained(path)
    return path
