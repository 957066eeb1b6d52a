"""`generate` for one prompt."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers

from tests.launch.commands import TORCHRUN, command, finish, long_ago, start
from tests.models import SMOL, cast, tiny_model
from tests.targets import cases
from tp_attention.launch import cli

DOCUMENT = "Café crème.\nThe second line is here, and it is a little longer than the first."


def greedy(model, tokenizer, text, count=6, raw=False):
    if raw:
        ids = tokenizer(text)["input_ids"]
    else:
        chat = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    row = torch.tensor([ids])
    out = model.generate(row, attention_mask=torch.ones_like(row), max_new_tokens=count)
    return out[0, len(ids) :].tolist()


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def generate_with(folder, *argv, **options):
    return command("generate", "--model", folder, "--max-new-tokens", 6, *argv, **options)


@pytest.fixture
def generate(folder):
    return partial(generate_with, folder)


@pytest.fixture
def generate_bytes(offline_folder):
    """The command starts much sooner with a token for each byte than with a real tokenizer."""
    return partial(generate_with, offline_folder)


def test_its_own_ranks_stream_the_text_once(generate, reference, tokenizer):
    outcome = generate("--prompt", "Hello", "--tp", 2)
    assert outcome.out == tokenizer.decode(greedy(reference, tokenizer, "Hello")) + "\n"


def test_a_prompt_as_people_save_it_reads_like_a_clean_one_from_a_file_or_stdin(
    generate_bytes, offline_folder, tmp_path
):
    saved = ("\n" + DOCUMENT + "\n\n").replace("\n", "\r\n").encode("utf-8-sig")
    (tmp_path / "prompt.txt").write_bytes(saved)
    clean = generate_bytes("--prompt", DOCUMENT, "--raw", "--json").json
    assert clean["token_ids"] == greedy(*load(offline_folder), DOCUMENT, raw=True)
    assert clean["prefill_tokens_per_second"] > 0 and clean["decode_tokens_per_second"] > 0
    for name, ranks in ((tmp_path / "prompt.txt", None), ("-", 3)):
        outcome = generate_bytes("--prompt-file", name, "--raw", "--json", ranks=ranks, stdin=saved)
        for key in ("prompt_tokens", "token_ids", "text"):
            assert outcome.json[key] == clean[key]


@cases("ranks", gpu=[1])
def test_it_decodes_from_a_graph_and_picks_tokens_that_transformers_finds_best(
    target, ranks, generate_bytes, offline_folder
):
    dtype = str(target.dtype).removeprefix("torch.")
    argv = ["--prompt", DOCUMENT, "--raw", "--dtype", dtype, "--json", "--max-new-tokens", 12]
    outcome = generate_bytes(*argv, ranks=ranks, target=target)
    new = outcome.json["token_ids"]
    model, tokenizer = load(offline_folder)
    ids = torch.tensor([tokenizer(DOCUMENT)["input_ids"] + new[:-1]])
    exact, rounded = (cast(model, each)(ids).logits[0, -12:] for each in (None, target.dtype))
    behind = exact.amax(1) - exact[range(12), new]
    assert behind.max() <= 3 * (rounded - exact).abs().max() and "CUDA graph" not in outcome.err


def test_a_seed_repeats_a_sample_at_any_size(generate_bytes):
    def sample(seed, ranks=None):
        argv = ["--prompt", "Hello", "--temperature", 1, "--top-p", 0.9, "--json", "--seed", seed]
        return generate_bytes(*argv, ranks=ranks).json["token_ids"]

    assert sample(1, ranks=2) == sample(1) != sample(2)


def test_a_saved_document_is_not_read_again_at_another_size(
    generate, reference, tokenizer, tmp_path
):
    path = tmp_path / "document.kv"
    first = generate("--prompt", DOCUMENT, "--save-cache", path, "--json", ranks=3).json
    assert first["token_ids"] == greedy(reference, tokenizer, DOCUMENT)
    expected = greedy(reference, tokenizer, DOCUMENT + "\n\nWhy?")
    for prompt, ranks in (("Why?", 4), (DOCUMENT + "\n\nWhy?", None)):
        answer = generate("--prompt", prompt, "--load-cache", path, "--json", ranks=ranks).json
        assert answer["token_ids"] == expected
        assert answer["prompt_tokens"] - answer["reused_tokens"] < 12


def test_a_long_prompt_gets_a_progress_bar_and_a_warning_that_rope_scaling_ends(
    generate, folder, tokenizer
):
    text = " ".join(map(str, range(180)))
    outcome = generate("--prompt", text, "--kv-dtype", "fp8", "--dtype", "bfloat16")
    assert outcome.status == 0 and "--rope-scaling" in outcome.err and "prefill" in outcome.err
    for flag, settings in (
        ("yarn", {"factor": 3.0, "original_max_position_embeddings": 256}),
        ("linear:4", {"factor": 4.0}),
    ):
        rope = {"rope_type": flag.split(":")[0], "rope_theta": 10000.0, **settings}
        scaled = transformers.AutoModelForCausalLM.from_pretrained(folder, rope_parameters=rope)
        outcome = generate("--prompt", text, "--rope-scaling", flag, "--json")
        assert outcome.json["token_ids"] == greedy(scaled, tokenizer, text)
        assert "warning" not in outcome.err


def test_an_adapter_applies(generate_bytes, offline_folder, tmp_path):
    peft = pytest.importorskip("peft")
    model, tokenizer = load(offline_folder)
    unadapted = greedy(model, tokenizer, "Hello")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=64)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(tmp_path)
    outcome = generate_bytes("--prompt", "Hello", "--adapter", tmp_path, "--json", ranks=2)
    assert outcome.json["token_ids"] == greedy(adapted, tokenizer, "Hello") != unadapted


def test_a_saved_cache_is_still_used_on_another_day(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text("{{ strftime_now('%d %b %Y') }}" + template.read_text())
    argv = ["generate", "--model", model, "--max-new-tokens", 1, "--json"]
    path = tmp_path / "kv"
    saved = command(*argv, "--prompt", DOCUMENT, "--save-cache", path, before=long_ago).json
    loaded = command(*argv, "--prompt", "Why?", "--load-cache", path).json
    assert loaded["reused_tokens"] > saved["prompt_tokens"] - 12


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--model {tmp}/nothing --prompt a", "nothing is no folder"),
        ("--model {tmp}/short --prompt a", "truncated"),
        ("--model {tmp}/bare --prompt a", "has no tokenizer"),
        ("--prompt-file {tmp}/nothing", "No such file"),
        ("--prompt-file {tmp}/blank", "the prompt is empty"),
        ("--prompt-file {tmp}/latin", "not UTF-8"),
        ("", "exactly one of --prompt"),
        ("--prompt a --tp 7", "7 ranks exceed the 6 query heads"),
        ("--prompt a --tp 99 --device cuda", "99 ranks need a GPU each"),
        ("--prompt a --tp 2 --max-new-tokens 99999999999999", "do not fit"),
        ("--prompt a --load-cache {tmp}/blank", "no safetensors"),
        ("--prompt a --save-cache {tmp}/no/where", "--save-cache"),
        ("--prompt a --top-p 2", "--top-p"),
    ],
)
def test_bad_input_gets_one_line_before_ranks_start(
    argv, message, offline_folder, tmp_path, capsys
):
    (tmp_path / "blank").write_text("\r\n \n")
    (tmp_path / "latin").write_text("café", "latin-1")
    weights = shutil.copytree(offline_folder, tmp_path / "short") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    tiny_model().config.save_pretrained(tmp_path / "bare")
    with pytest.raises(SystemExit) as exit:
        cli.main(["generate", "--model", str(offline_folder), *argv.format(tmp=tmp_path).split()])
    said = exit.value.code if isinstance(exit.value.code, str) else capsys.readouterr().err.strip()
    assert exit.value.code and message in said and "\n" not in said


def test_a_world_that_tp_does_not_divide_is_refused(generate_bytes):
    outcome = generate_bytes("--prompt", "a", "--tp", 2, ranks=3)
    assert outcome.status != 0
    assert outcome.err.startswith("tp-attention: tp=2")
    assert "Traceback" not in outcome.err


@pytest.mark.slow
def test_smollm2_gives_transformers_tokens_at_every_size_and_under_torchrun(real_tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    prompt = "Why is the sky blue?"
    expected = greedy(model, real_tokenizer, prompt, 32)
    argv = ["generate", "--model", SMOL, "--prompt", prompt, "--max-new-tokens", 32, "--json"]
    for tp in (1, 3, 4):
        assert command(*argv, ranks=tp).json["token_ids"] == expected
    outcome = finish(
        start(*TORCHRUN, "--standalone", "--nproc-per-node", 2, "-m", "tp_attention", *argv)
    )
    assert json.loads(outcome.out)["token_ids"] == expected


def test_a_single_prompt_takes_a_system_text_a_stop_and_top_k(
    generate, reference, tokenizer, tmp_path
):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    new = reference.generate(torch.tensor([ids]), max_new_tokens=6)[0, -6:]
    text = tokenizer.decode(new)
    border = len(tokenizer.decode(new[:3]))
    stop = text[border - 1 : border + 1]  # across two tokens
    options = ["--prompt", "Hello", "--system", "Be brief."]
    assert generate(*options, f"--stop={stop}", ranks=2).out == text.partition(stop)[0] + "\n"
    saving = ["--top-k", 1, "--temperature", 9, "--save-cache", tmp_path / "cache", "--json"]
    assert generate(*options, *saving).json["text"] == text
    loaded = generate("--prompt", "Hello", "--load-cache", tmp_path / "cache", "--json")
    assert loaded.json["text"] == text


def test_a_system_text_for_a_raw_prompt_is_refused_and_rows_as_one_prompt_get_a_warning(
    generate_bytes, tmp_path
):
    assert "--raw uses none" in generate_bytes("--prompt", "Hi", "--system", "Hush.", "--raw").err
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    outcome = generate_bytes("--prompt-file", tmp_path / "rows.jsonl")
    assert "--prompts takes one from each line" in outcome.err
