"""The launcher's tests get a small tokenizer: every rank loads it, and a real one takes long."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.models import SMOL, tiny_model
from tp_attention.launch.training.settings import SHIPPED

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Tests that count tokens take each of these words for one, as they would be in a real vocabulary.
WORDS = ["system", "user", "assistant", "Hello", "Why", "Blue", "The sky is blue", "a b c d e f g"]


def sample_texts():
    for name in ("sample-train.jsonl", "sample-eval.jsonl"):
        for line in (SHIPPED / name).read_text().splitlines():
            for message in json.loads(line)["messages"]:
                yield message["content"]


@pytest.fixture(scope="session")
def tokenizer():
    """A byte-level BPE of about a thousand tokens, trained on the shipped sample."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*WORDS, *sample_texts()], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        unk_token="<|endoftext|>",
        chat_template=CHATML,
    )


@pytest.fixture(scope="session")
def real_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def folder(tmp_path_factory, tokenizer):
    """A small model with a sliding layer, and the small tokenizer."""
    path = tmp_path_factory.mktemp("model")
    tiny_model("qwen3", vocab_size=len(tokenizer), tie_word_embeddings=True).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture
def training(folder, tmp_path):
    """The arguments of a short run on the shipped sample."""
    lines = [
        f"model: {folder}",
        "data: sample-train.jsonl",
        "eval_data: sample-eval.jsonl",
        f"output: {tmp_path / 'out'}",
        "steps: 6",
        "sequence_length: 96",
        "batch_size: 2",
        "learning_rate: 1e-2",
        "adam_epsilon: 1e-3",
        "warmup_steps: 2",
        "save_every: 2",
    ]
    (tmp_path / "run.yaml").write_text("\n".join(lines) + "\n")
    return ["train", tmp_path / "run.yaml"]
