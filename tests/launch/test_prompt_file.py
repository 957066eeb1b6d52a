"""`generate --prompts`."""

import gzip
import json
import os
import shutil
import signal

import pytest
import transformers

import tp_attention as tpa
from tests.launch.commands import command, wait_for
from tests.launch.test_llm import CHAT, Reference
from tests.targets import cases
from tp_attention.inference import scheduler
from tp_attention.launch import lock
from tp_attention.launch.offline import prompt_file

ROWS = [
    {"id": "007", "prompt": "Café <s>crème</s>\u2028?", "tags": [{"text": "a"}]},
    {"messages": CHAT, "text": "mine", "score": 1.5},
    {"prompt": "Why", "messages": None},
]


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parsed(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


@pytest.fixture
def generate(offline_folder, tmp_path):
    def run(rows, *argv, name="in.jsonl", output=True, **options):
        (tmp_path / name).write_bytes(rows if isinstance(rows, bytes) else as_lines(rows).encode())
        usual = ["--model", offline_folder, "--max-new-tokens", 5, "--prompts", tmp_path / name]
        if output:
            usual += ["--output", tmp_path / "out.jsonl"]
        return command("generate", *usual, *argv, **options)

    return run


@cases("ranks tp", [(None, 1), (4, 2)], gpu_float32=[(None, 1)])
def test_each_completion_is_a_line_in_order_with_its_rows_fields(
    target, ranks, tp, generate, offline_folder, tmp_path
):
    reference = Reference(offline_folder)
    options = ["--tp", tp, "--n", 2, "--system", "Be kind.", "--json"]
    assert generate(ROWS, *options, ranks=ranks, target=target).json["lines"] == 6
    lines = parsed((tmp_path / "out.jsonl").read_text())
    assert lines[::2] == lines[1::2]
    ours = [
        [line.pop(name) for name in ("text", "token_ids", "finish_reason")] for line in lines[::2]
    ]
    assert lines[::2] == [
        {"id": "007", "tags": [{"text": "a"}]},
        {"input_text": "mine", "score": 1.5},
        {},
    ]
    with_system = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Why"}]
    for found, prompt in zip(ours[1:], (CHAT, with_system), strict=True):
        ids = reference.greedy(prompt)
        assert found == [reference.tokenizer.decode(ids, skip_special_tokens=True), ids, "length"]


def test_a_file_as_people_save_it_reads_like_a_clean_one(generate):
    clean = generate(ROWS, output=False).out
    assert len(parsed(clean)) == 3
    with_blank_lines = "\n" + as_lines(ROWS).replace("\n", "\n\n").rstrip()
    for name, data in (
        ("windows.txt", with_blank_lines.replace("\n", "\r\n").encode("utf-8-sig")),
        ("array.json.gz", gzip.compress(json.dumps(ROWS, indent=1).encode())),
    ):
        assert generate(data, name=name, output=False).out == clean


def few_at_a_time():
    scheduler.MAX_RUNNING = 4
    prompt_file.BATCH_LINES = 30
    lock._PATIENCE = 0.1


def test_after_a_kill_the_same_command_goes_on_and_no_other_does(generate, tmp_path):
    rows = [{"prompt": f"é{n}", "n": n} for n in range(50)]
    path = tmp_path / "out.jsonl"
    options = ["--n", 3, "--temperature", 1, "--seed", 1, "--max-new-tokens", 12]
    whole = generate(rows, *options, output=False).out.encode()

    def kill(pids):
        wait_for(lambda: path.exists() and path.read_bytes().count(b"\n") > 3)
        os.kill(pids[0], signal.SIGSTOP)
        assert "another job is running" in generate(rows, *options, before=few_at_a_time).err
        os.kill(pids[0], signal.SIGKILL)

    generate(rows, *options, before=few_at_a_time, meanwhile=kill)
    assert whole.startswith(path.read_bytes()) and len(path.read_bytes()) < len(whole)
    lines = whole.splitlines(keepends=True)
    unfinished = b"".join(lines[:4]) + lines[4][:25]
    path.write_bytes(unfinished)
    for others, more, message in (
        (rows, ["--seed", 2], "--seed was 1, not 2"),
        (rows[::-1], [], "other prompts"),
    ):
        assert message in generate(others, *options, *more).err
        assert path.read_bytes() == unfinished
    assert generate(rows, *options, "--json", before=few_at_a_time, ranks=2).json["kept_lines"] == 4
    assert path.read_bytes() == whole
    assert generate(rows + rows[:1], *options, "--json").json["kept_lines"] == 150
    assert path.read_bytes() == whole + b"".join(lines[:3])


@pytest.mark.parametrize("content", [b"my notes", b'{"text": "a row of a data set"}\n'])
def test_a_file_of_the_users_is_never_written_to(generate, tmp_path, content):
    (tmp_path / "out.jsonl").write_bytes(content)
    assert "is no completion" in generate([{"prompt": "a"}]).err
    assert (tmp_path / "out.jsonl").read_bytes() == content


def test_a_table_of_one_column_or_with_messages_is_read(generate):
    expected = generate([{"prompt": "007"}, {"messages": CHAT}], output=False).out
    one_column = generate(b"Prompt\n007\n", name="a.csv", output=False)
    assert one_column.out == expected.splitlines(keepends=True)[0]
    cell = json.dumps(CHAT).replace('"', '""')
    table = f'prompt,messages\n007,\n,"{cell}"\n'
    assert generate(table.encode(), name="b.csv", output=False).out == expected


def test_no_line_is_kept_that_is_not_known_to_answer_its_prompt_from_this_model(
    generate, offline_folder, tmp_path
):
    rows = [{"prompt": word} for word in ("One", "Two, then", "3")]
    path = tmp_path / "out.jsonl"
    model = ["--model", shutil.copytree(offline_folder, tmp_path / "model")]
    assert generate(rows, "--temperature", 1).status == 0
    model += ["--temperature", 1]
    assert generate(rows, *model, "--json").json["kept_lines"] == 3  # a model may move
    whole = path.read_bytes()
    weights = tmp_path / "model" / "model.safetensors"

    path.write_bytes(b"".join(whole.splitlines(True)[::2]))
    assert "line 2 of" in generate(rows, *model).err
    path.write_bytes(whole)
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\x80\x3f")
    assert "written by another model" in generate(rows, *model).err
    (tmp_path / ".out.jsonl.tp-attention").unlink()
    assert "is missing" in generate(rows, *model).err and path.read_bytes() == whole


def without_loading():
    prompt_file.fetch_weights = None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            '{"question": "a"}',
            """line 2: a row needs "prompt" or "messages"; this one has 'question'""",
        ),
        ('{"prompt": "a", "messages": []}', "this one has both"),
        ('{"prompt": " "}', "line 2: the prompt is empty"),
        ('{"prompt": 5}', 'line 2: "prompt" must be a string'),
        ('{"prompt": "\\ud83d"}', "line 2: 'utf-8' codec"),
        ('{"messages": [{"role": "usr", "content": "a"}]}', "line 2: unknown role 'usr'"),
        ('{"prompt": "a"', "line 2: not JSON"),
    ],
)
def test_a_bad_row_is_named_before_the_model_loads(generate, tmp_path, line, message):
    outcome = generate(f'{{"prompt": "a"}}\n{line}\n'.encode(), before=without_loading)
    assert outcome.status == 1 and message in outcome.err and not (tmp_path / "out.jsonl").exists()


@pytest.mark.slow
def test_the_commands_own_replicas_write_the_same_lines(generate):
    options = ["--temperature", 1, "--seed", 1, "--top-k", 20]
    options += ["--stop", "a", "--max-new-tokens", 30]
    lines = generate(ROWS * 3, *options, "--dp", 2, output=False).out
    assert len(parsed(lines)) == 9 and lines == generate(ROWS * 3, *options, output=False).out


def test_the_models_generation_config_gives_one_text_on_every_route(
    generate, offline_folder, tmp_path
):
    folder = shutil.copytree(offline_folder, tmp_path / "model")
    model = ["--model", folder, "--max-new-tokens", 12]

    def both(*options):
        (line,) = parsed(generate([{"prompt": "Why"}], *model, *options, output=False, ranks=3).out)
        single = command("generate", "--prompt", "Why", "--json", *model, *options, ranks=2)
        assert single.json["token_ids"] == line["token_ids"]
        return line["token_ids"]

    transformers.GenerationConfig(
        do_sample=True, repetition_penalty=3.0, top_k=20, min_p=0.1
    ).save_pretrained(folder)
    assert generate(ROWS, *model, "--repetition-penalty", 1).status == 0
    path = tmp_path / ".out.jsonl.tp-attention"
    record = json.loads(path.read_text())
    del record["settings"]["--repetition-penalty"]  # as in a record of a run that applied none
    path.write_text(json.dumps(record))
    assert "its --repetition-penalty was 1.0, not 3.0" in generate(ROWS, *model).err
    assert generate(ROWS, *model, "--repetition-penalty", 1, "--json").json["kept_lines"] == 3
    penalised = both()
    assert penalised != both("--repetition-penalty", 1)
    assert penalised != both("--temperature", 2, "--seed", 1)
    with tpa.LLM(folder) as llm:
        assert llm.generate("Why", 12)[0].token_ids == penalised
