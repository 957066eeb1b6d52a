import json

import pytest
import torch

from tp_attention.launch.training import corpus
from tp_attention.launch.training.corpus import Corpus, pack


@pytest.fixture
def packed(tmp_path, tokenizer):
    def read(name, content, length=64):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = Corpus(pack([str(tmp_path / name)], tokenizer, length, tmp_path / "packed"), length)
        return rows, rows.batch(list(range(len(rows))))

    return read


def test_only_replies_are_learned_and_a_conversation_that_fits_stays_in_one_row(packed, tokenizer):
    roles = ["system", "user", "assistant", "user", "assistant"]
    chat = [
        {"role": role, "content": text}
        for role, text in zip(roles, ["Be brief.", "Hi", "Héllo", "a", "a"], strict=True)
    ]
    _, batch = packed("chat.jsonl", (json.dumps({"messages": chat}) + "\n") * 2)
    expected = tokenizer.apply_chat_template(chat)["input_ids"]
    for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
        assert ids[: len(expected)].tolist() == expected
        assert tokenizer.decode(labels[labels != -100]) == "Héllo<|im_end|>a<|im_end|>"


def test_documents_restart_their_positions_and_predict_nothing_across_a_border(packed, tokenizer):
    _, batch = packed("text.jsonl", '{"text": "a b c"}\n{"text": "d e f g"}\n', 6)
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1], [0, 1, 2, 0, 1, 2]]
    assert (batch["labels"] != -100).int().tolist() == [[0, 1, 1, 1, 0, 1], [0, 1, 1, 0, 0, 0]]


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "Café\n\n<|im_end|> 007\nend"), ("a.jsonl", '{"text": "Café"}\n{"text": "1e5"}')]
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, text, packed, tokenizer, monkeypatch):
    clean = packed(name, text)[1]["input_ids"]
    saved = packed(name, f"\n{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))[1]["input_ids"]
    assert torch.equal(saved, clean) and (clean == tokenizer.eos_token_id).sum() == 1 + name.endswith("jsonl")
    monkeypatch.setattr(corpus, "_PIECE", 1)
    assert tokenizer.decode(packed("in pieces " + name, text)[1]["input_ids"]) == tokenizer.decode(clean)


def test_each_epoch_visits_every_row_in_an_order_of_its_own(packed):
    rows = packed("a.txt", "word " * 100, 8)[0]
    first, second = rows.shuffled(0, len(rows), 5), rows.shuffled(len(rows), len(rows), 5)
    assert sorted(first) == sorted(second) == list(range(len(rows))) and first != second != rows.shuffled(
        0, len(rows), 6
    )
    assert rows.shuffled(len(rows) - 2, 4, 5) == first[-2:] + second[:2]


@pytest.mark.parametrize(
    "row",
    [
        "{",
        "[]",
        '{"text": 3}',
        '{"text": "\\ud83d"}',
        '{"messages": "hi"}',
        '{"messages": [{"role": "user", "content": "a"}]}',
        json.dumps({"messages": [{"role": role, "content": "a"} for role in ("user", "Assistant", "assistant")]}),
    ],
)
def test_a_bad_row_is_refused_with_its_line_number(row, packed):
    with pytest.raises(ValueError, match=r"a\.jsonl, line 3: "):
        packed("a.jsonl", f'{{"text": "a"}}\n\n{row}\n')


def test_a_file_without_text_is_refused(packed):
    with pytest.raises(ValueError, match="no text"):
        packed("a.txt", "\n \n")
