"""From data files in every format to packed rows."""

import csv
import gzip
import io
import json
import random
import tracemalloc

import huggingface_hub
import numpy as np
import pytest
import torch

from tp_attention.launch.data_sets.corpus import Corpus, pack
from tp_attention.launch.data_sets.packing import ID, LEARNED, Recipe, split
from tp_attention.launch.data_sets.places import locate
from tp_attention.launch.data_sets.sources import read

ALPACA = [
    {"instruction": 'Say "007",\nthen stop', "input": "", "output": "007"},
    {"instruction": "Date?", "input": "Café; today", "output": "2024-01-02"},
]
CHATS = [
    {
        "messages": [
            {"role": "user", "content": 'Say "007",\nthen stop'},
            {"role": "assistant", "content": "007"},
        ]
    },
    {
        "messages": [
            {"role": "user", "content": "Date?\n\nCafé; today"},
            {"role": "assistant", "content": "2024-01-02"},
        ]
    },
]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, delimiter=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, rows[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


@pytest.fixture
def packed(tmp_path, tokenizer):
    """Write a file if it is given content, pack it, and return the corpus and all its rows."""

    def read(name, content=None, length=64, **options):
        if content is not None:
            data = content if isinstance(content, bytes) else content.encode()
            (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        sources = locate(name, "data", tmp_path)
        path = pack(sources, Recipe(tokenizer, length, **options), tmp_path / ".packed")
        rows = Corpus(path, length)
        return rows, rows.batch(list(range(len(rows))))

    return read


@pytest.fixture
def learned(tokenizer):
    return lambda batch: tokenizer.decode(batch["labels"][batch["labels"] != -100])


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
    ("name", "text"),
    [("a.txt", "Café\n\n<|im_end|> 007\nend"), ("a.jsonl", '{"text": "Café"}\n{"text": "1e5"}')],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, text, packed, tokenizer):
    clean = packed(name, text)[1]["input_ids"]
    saved = packed(name, f"\n{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))[1]["input_ids"]
    assert torch.equal(saved, clean)
    documents = 2 if name.endswith("jsonl") else 1
    assert (clean == tokenizer.eos_token_id).sum() == documents


def test_each_epoch_visits_every_row_in_an_order_of_its_own(packed):
    rows = packed("a.txt", "word " * 100, 8)[0]
    first = rows.shuffled(0, len(rows), 5)
    second = rows.shuffled(len(rows), len(rows), 5)
    assert sorted(first) == sorted(second) == list(range(len(rows)))
    assert first != second != rows.shuffled(0, len(rows), 6)
    assert rows.shuffled(len(rows) - 2, 4, 5) == first[-2:] + second[:2]


@pytest.mark.parametrize(
    "row",
    [
        "{",
        "[]",
        '{"text": 3}',
        '{"question": "a"}',
        '{"input_ids": [1, 2], "labels": [2, 3]}',
        '{"input_ids": [1, -2]}',
        '{"messages": [{"role": "user", "content": [{"type": "image"}]}, '
        '{"role": "assistant", "content": "a"}]}',
        '{"text": "\\ud83d"}',
        '{"messages": "hi"}',
        '{"messages": [{"role": "user", "content": "a"}]}',
        json.dumps(
            {
                "messages": [
                    {"role": role, "content": "a"} for role in ("user", "Assistant", "assistant")
                ]
            }
        ),
    ],
)
def test_a_bad_row_is_refused_with_its_line_number(row, packed):
    with pytest.raises(ValueError, match=r"a\.jsonl, line 3: "):
        packed("a.jsonl", f'{{"text": "a"}}\n\n{row}\n')


def test_a_file_without_text_is_refused(packed):
    with pytest.raises(ValueError, match="no text"):
        packed("a.txt", "\n \n")


SHAREGPT = [
    {
        "conversations": [
            {"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]}
            for m in row["messages"]
        ]
    }
    for row in CHATS
]
PARTS = [
    {
        "messages": [
            m | {"content": [{"type": "text", "text": m["content"]}]} for m in row["messages"]
        ]
    }
    for row in CHATS
]
FORMS = {
    "array.json": json.dumps(ALPACA, indent=2),
    "one line.JSON": json.dumps(ALPACA),
    "wrapped.json": json.dumps({"version": 1, "data": ALPACA}, indent=1),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ALPACA),
    "a.jl": lines(ALPACA),
    "a.json.gz": json.dumps(ALPACA),
    "a.jsonl.gz": lines(SHAREGPT),
    "parts.jsonl": lines(PARTS),
    "turns.jsonl": lines(
        {"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in CHATS
    ),
    "json.txt": lines(ALPACA),
    "a.csv": table(ALPACA) + ",,\n",
    "excel.csv": table(ALPACA, ";").replace("instruction", "Instruction "),
    "a.tsv.gz": table(ALPACA, "\t"),
    "titled.csv": "sep=,\nMy data,,\n\n" + table(ALPACA),
    "table": table(ALPACA),
    "turns.csv": table(
        [
            {
                "prompt": json.dumps(row["messages"][:1]),
                "completion": json.dumps(row["messages"][1:]),
            }
            for row in CHATS
        ]
    ),
    "capitals.jsonl": lines(
        [ALPACA[0], {name.title(): value for name, value in ALPACA[1].items()}]
    ),
    "fields.jsonl": lines(
        {"Messages": [{k.title(): v for k, v in m.items()} for m in row["messages"]]}
        for row in CHATS
    ),
    "cells.csv": table([{"messages": json.dumps(row["messages"])} for row in CHATS]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_the_same_chats_gives_the_same_tokens(name, packed, learned):
    expected, batch = packed("chats.jsonl", lines(CHATS))
    assert learned(batch) == "007<|im_end|>2024-01-02<|im_end|>"
    for content in (FORMS[name], f"\n{FORMS[name]}\n".replace("\n", "\r\n").encode("utf-8-sig")):
        found = packed(name, content)[0]
        assert found.checksum == expected.checksum and not found.notes["warnings"]


def test_folders_globs_parquet_and_saved_data_sets_do_too(packed, tmp_path):
    datasets = pytest.importorskip("datasets")
    expected = packed("chats.jsonl", lines(CHATS))[0].checksum
    (tmp_path / "set[1]" / "more").mkdir(parents=True)
    for name, content in {
        "a.csv": table(ALPACA[:1]),
        "more/b.jl": lines(CHATS[1:]),
        "README.md": "Hi",
        ".x": "Hi",
    }.items():
        (tmp_path / "set[1]" / name).write_text(content)
    datasets.Dataset.from_list(ALPACA).to_parquet(tmp_path / "a.parquet")
    datasets.Dataset.from_list(CHATS).save_to_disk(tmp_path / "saved")
    datasets.Dataset.from_list(CHATS).with_format("torch", columns=[]).save_to_disk(
        tmp_path / "formatted", num_shards=2
    )
    for name in ("set[1]", "set*/**/[ab].*", "a.parquet", "saved", "formatted"):
        assert packed(name)[0].checksum == expected, name


@pytest.mark.parametrize("name", ["set", "set/*"])
@pytest.mark.parametrize(
    ("data", "content"), [("a.jsonl", lines(CHATS)), ("a.txt", "Hi")], ids=["rows", "text"]
)
def test_backups_and_the_systems_files_are_skipped_by_name(
    name, data, content, packed, tmp_path, capsys
):
    (tmp_path / "set").mkdir()
    for file in (data, f"{data}.bak", f"{data}~", "desktop.ini"):
        (tmp_path / "set" / file).write_text(content)
    assert packed(name)[0].checksum == packed(f"set/{data}.bak")[0].checksum
    assert f"skipped {data}.bak, {data}~, desktop.ini" in capsys.readouterr().err


def test_features_are_decoded_and_a_none_inside_json_stays(packed, learned, tmp_path):
    datasets = pytest.importorskip("datasets")
    message = {"role": datasets.Value("string"), "content": datasets.Json()}
    features = datasets.Features({"messages": datasets.List(message), "extra": datasets.Json()})
    chat = [
        {"role": "user", "content": [{"type": "text", "text": "Well?"}]},
        {"role": "assistant", "content": "Yes"},
    ]
    rows = datasets.Dataset.from_list([{"messages": chat, "extra": {"zone": None}}], features)
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        assert learned(packed(name)[1]) == "Yes<|im_end|>"
        assert [row for _, row in read(str(tmp_path / name))] == list(rows)


OUTPUTS = ["007", "NA", "2024-01-02", "1.50"]
CODES = [{"instruction": "Code?", "output": output} for output in OUTPUTS]
CARD = """---
configs:
- config_name: default
  data_files: train.csv
  column_names: [instruction, output]
---
"""


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": table(CODES)},
        {"train.tsv": table(CODES, "\t")},
        {"train.jsonl": lines(CODES)},
        {"train.csv": table(CODES).partition("\n")[2], "README.md": CARD},
    ],
    ids=["csv", "tsv", "json", "options"],
)
def test_text_in_a_set_on_the_hub_stays_text(files, packed, learned, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "team" / "codes").mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "team" / "codes" / name).write_text(content)
    for part, rows in {
        "train": OUTPUTS,
        "all": OUTPUTS,
        "train[:25%]": OUTPUTS[:1],
        "train[-2:-1]": OUTPUTS[2:3],
    }.items():
        assert learned(packed(f"team/codes:{part}")[1]).split("<|im_end|>")[:-1] == rows


def test_offline_its_files_are_read_from_the_hubs_cache(packed, learned, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    cached = tmp_path / "hub" / "datasets--team--codes"
    revision = "a" * 40
    for name, content in {
        "refs/main": revision,
        f"snapshots/{revision}/train.csv": table(CODES[:1]),
    }.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(content)
    assert learned(packed("team/codes:train")[1]) == "007<|im_end|>"


def test_a_tsv_file_keeps_quotes_and_commas_that_can_only_be_text(packed, learned):
    _, batch = packed("a.tsv", 'prompt\tcompletion\nA\t 5", or 6"\n')
    assert learned(batch) == ' 5", or 6"<|im_end|>'
    assert learned(packed("b.tsv", "text\na, b\n")[1]) == ", b<|im_end|>"
    assert learned(packed("c.tsv", '"prompt"\t"completion"\n"A"\t" B"\n')[1]) == " B<|im_end|>"


def test_a_name_with_a_split_goes_to_datasets(packed, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for name, rows in (("train", ALPACA[:1]), ("test", ALPACA)):
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / "team" / "set" / f"{name}.parquet")
    assert packed("team/set:test")[0].checksum == packed("chats.jsonl", lines(CHATS))[0].checksum
    with pytest.raises(ValueError, match=r"team/set:dev.*split"):
        packed("team/set:dev")
    with pytest.raises(FileNotFoundError, match="name:split"):
        packed("team/other")


def test_a_completion_is_joined_raw_and_tokens_are_taken_as_they_are(packed, learned, tokenizer):
    batch = packed("a.jsonl", lines([{"prompt": "The sky is", "completion": " blue"}]))[1]
    assert tokenizer.decode(batch["input_ids"][0, :5]) == "The sky is blue<|im_end|>"
    assert learned(batch) == " blue<|im_end|>"
    rows = [
        {"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, 0], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [8, 9]},
    ]
    batch = packed("b.jsonl", lines(rows), 5)[1]
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8, 9]]
    assert batch["labels"].tolist() == [[-100, -100, 7, -100, 9]]


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        (
            "a.jsonl",
            lines([{"text": "<|im_start|>user"}] * 3 + [{"text": "a"}]),
            "3 texts look chat-formatted",
        ),
        (
            "a.jsonl",
            lines([ALPACA[0] | {"output": "word " * 99}] * 2),
            "2 conversations or prompts are longer",
        ),
        (
            "a.jsonl",
            lines([*ALPACA, {"text": " "}, {"conversations": []}]),
            "2 rows have nothing to learn",
        ),
        ("a.jsonl", lines([ALPACA[0] | {"text": "Say it: 007"}]), None),
        ("a.txt", "Roses are red, they say\nViolets, blue\nAnd so, on\n", None),
        ("a.md", '[1] A note, with "quotes".\nMore\n{"text": "a"}\n', None),
    ],
)
def test_what_may_not_be_meant_gets_one_counted_warning(name, content, warning, packed):
    warnings = packed(name, content)[0].notes["warnings"]
    if warning is None:
        assert warnings == []
    else:
        assert len(warnings) == 1
        assert warnings[0].startswith(warning)


def test_control_tokens_act_on_request(packed, tokenizer):
    text = "<|im_start|>user\nHi<|im_end|>"
    rows, batch = packed("a.jsonl", lines([{"text": text}]), control_tokens=True)
    assert batch["input_ids"][0, : rows.notes["tokens"]].tolist() == tokenizer.encode(text)
    assert not rows.notes["warnings"]


@pytest.mark.parametrize("over", [1, 2])
def test_a_chat_just_longer_than_a_row_keeps_its_reply_with_its_question(
    over, packed, learned, tokenizer
):
    length = len(tokenizer.apply_chat_template(CHATS[1]["messages"])["input_ids"]) - over
    short = {"prompt": "a", "completion": " b"}
    batch = packed("a.jsonl", lines([short, CHATS[1]]), length)[1]
    assert len(batch["labels"]) == 2 and learned(batch) == " b<|im_end|>2024-01-02<|im_end|>"
    assert "Date?\n\nCafé; today" in tokenizer.decode(batch["input_ids"][1])


def test_a_split_learns_each_token_once_after_those_that_came_before_it():
    draw = random.Random(0)
    for _ in range(300):
        flags = [turn % 2 for turn in range(draw.randint(2, 9)) for _ in range(draw.randint(1, 30))]
        words = np.arange(len(flags)) | LEARNED * np.array(flags)
        length = draw.randint(2, 40)
        parts = list(split(words, length))
        assert all(len(part) <= length and (np.diff(part & ID) == 1).all() for part in parts)
        learned = [word for part in parts for word in part[1:] if word & LEARNED]
        assert learned == [word for word in words if word & LEARNED]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text": }\n]', "line 3: not JSON"),
        ("a.json", '[{"text": "a"},', "ends inside an array"),
        ("a.csv", "question,answer\na,b\n", "line 2: .*has 'question', 'answer'"),
        ("a.csv", 'text\n"a\nb"\nc, d\n', "line 4: 2 cells"),
        ("a.csv", 'text\n"a\n', "line 2: not a table"),
        ("a.csv", "text\né".encode("cp1252"), "not UTF-8"),
        ("a.txt", b"a" * 99999 + b"\xff", "not UTF-8"),
        ("a.csv", "```csv\ntext\na\n```\n", "line 1: .*Markdown fence"),
        ("a.txt", "Hi".encode("utf-16-le"), "line 1: .*zero byte"),
        ("a.txt", lines([{"question": "a"}] * 2), "line 1: .*has 'question'"),
        ("a.dat", "q\ta\n1\t2\n3\t4\n", "line 2: .*has 'q', 'a'"),
        (
            "a.tsv",
            'instruction\toutput\na\t"A\nb\tB\nc\t5"\n',
            "line 2: a quote here and one 2 lines on",
        ),
        ("a.tsv", 'text\nfirst\n"Hello"\n', 'line 3: the quotes in "Hello"'),
        (
            "a.csv",
            table([{"prompt": str(CHATS[0]["messages"]), "completion": "a"}]),
            'line 2: "prompt" looks like',
        ),
        ("a.jsonl", lines([ALPACA[1] | {"Input": "other"}]), 'line 1: "input" stands twice'),
        ("a.jsonl", '{"text": "a", "text": "b"}', 'line 1: "text" stands twice'),
        (
            "a.jsonl",
            lines([ALPACA[0] | {"text": "a"}]),
            'line 1: "text" and "output" give different things',
        ),
        (
            "a.jsonl",
            lines([CHATS[0] | {"tools": [{"name": "clock"}]}]),
            'line 1: the chat template drops "tools"',
        ),
    ],
    ids=range(18),
)
def test_a_bad_file_is_refused_with_its_place(name, content, message, packed):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        packed(name, content)


def test_a_long_line_is_tokenized_in_pieces(packed, tokenizer, tmp_path):
    packed("warm.txt", "a")
    text = "The sky is blue. " * 30_000
    (tmp_path / "a.txt").write_text(text)
    tracemalloc.start()
    path = pack([str(tmp_path / "a.txt")], Recipe(tokenizer, 64), tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    expected = [*tokenizer.encode(text), tokenizer.eos_token_id]
    ids = Corpus(path, 64).rows.ravel() & ID
    assert ids[: len(expected)].tolist() == expected
    assert peak < 30 * len(text)
