import json
import shutil

import pytest
import torch
import transformers

from tests.launch.commands import TORCHRUN, command, finish, long_ago, start
from tests.models import SMOL, cast, tiny_model
from tests.targets import cases
from tp_attention.launch import cli

DOCUMENT = "Café crème.\nThe second line is here, and it is a little longer than the first."


def greedy(model, tokenizer, text, count=6, raw=False):
    chat = [{"role": "user", "content": text}]
    ids = (
        tokenizer(text) if raw else tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    )["input_ids"]
    return model.generate(torch.tensor([ids]), max_new_tokens=count)[0, len(ids) :].tolist()


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture
def generate(folder):
    return lambda *argv, **options: command(
        "generate", "--model", folder, "--max-new-tokens", 6, *argv, **options
    )


def test_its_own_ranks_stream_the_text_once(generate, reference, tokenizer):
    outcome = generate("--prompt", "Hello", "--tp", 2)
    assert outcome.out == tokenizer.decode(greedy(reference, tokenizer, "Hello")) + "\n"


def test_a_prompt_as_people_save_it_reads_like_a_clean_one_from_a_file_or_stdin(
    generate, reference, tokenizer, tmp_path
):
    saved = ("\n" + DOCUMENT + "\n\n").replace("\n", "\r\n").encode("utf-8-sig")
    (tmp_path / "prompt.txt").write_bytes(saved)
    clean = generate("--prompt", DOCUMENT, "--raw", "--json").json
    assert clean["token_ids"] == greedy(reference, tokenizer, DOCUMENT, raw=True)
    assert clean["prefill_tokens_per_second"] > 0 and clean["decode_tokens_per_second"] > 0
    for name, ranks in ((tmp_path / "prompt.txt", None), ("-", 3)):
        result = generate("--prompt-file", name, "--raw", "--json", ranks=ranks, stdin=saved).json
        assert (result["prompt_tokens"], result["text"]) == (clean["prompt_tokens"], clean["text"])


@cases("ranks", gpu=[1])
def test_it_decodes_from_a_graph_and_picks_tokens_that_transformers_finds_best(
    target, ranks, offline_folder
):
    dtype = str(target.dtype).removeprefix("torch.")
    argv = [
        "generate",
        "--model",
        offline_folder,
        "--prompt",
        DOCUMENT,
        "--raw",
        "--dtype",
        dtype,
        "--json",
    ]
    outcome = command(*argv, "--max-new-tokens", 12, ranks=ranks, target=target)
    new, model = (
        outcome.json["token_ids"],
        transformers.AutoModelForCausalLM.from_pretrained(offline_folder),
    )
    ids = torch.tensor(
        [
            transformers.AutoTokenizer.from_pretrained(offline_folder)(DOCUMENT)["input_ids"]
            + new[:-1]
        ]
    )
    exact, rounded = (cast(model, each)(ids).logits[0, -12:] for each in (None, target.dtype))
    behind = exact.amax(1) - exact[range(12), new]
    assert behind.max() <= 3 * (rounded - exact).abs().max() and "CUDA graph" not in outcome.err


def test_a_seed_repeats_a_sample_at_any_size(generate):
    options = ("--prompt", "Hello", "--temperature", 1, "--top-p", 0.9, "--json", "--seed")
    first, again, other = (
        generate(*options, seed, ranks=n).json["text"] for seed, n in ((1, None), (1, 2), (2, None))
    )
    assert first == again != other


def test_a_saved_document_is_not_read_again_at_another_size(
    generate, reference, tokenizer, tmp_path
):
    path = tmp_path / "document.kv"
    first = generate("--prompt", DOCUMENT, "--save-cache", path, "--json", ranks=3).json
    assert first["token_ids"] == greedy(reference, tokenizer, DOCUMENT)
    for prompt, ranks in (("Why?", 4), (DOCUMENT + "\n\nWhy?", None)):
        answer = generate("--prompt", prompt, "--load-cache", path, "--json", ranks=ranks).json
        assert answer["token_ids"] == greedy(reference, tokenizer, DOCUMENT + "\n\nWhy?")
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
        assert (
            outcome.json["token_ids"] == greedy(scaled, tokenizer, text)
            and "warning" not in outcome.err
        )


def test_an_adapter_applies(generate, folder, reference, tokenizer, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=64)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config)
    adapted.save_pretrained(tmp_path)
    ids = generate("--prompt", "Hello", "--adapter", tmp_path, "--json", ranks=2).json["token_ids"]
    assert ids == greedy(adapted, tokenizer, "Hello") != greedy(reference, tokenizer, "Hello")


def test_a_saved_cache_is_still_used_on_another_day(folder, tmp_path):
    shutil.copytree(folder, model := tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text("{{ strftime_now('%d %b %Y') }}" + template.read_text())
    argv = ["generate", "--model", model, "--max-new-tokens", 1, "--json"]
    saved = command(
        *argv, "--prompt", DOCUMENT, "--save-cache", tmp_path / "kv", before=long_ago
    ).json
    loaded = command(*argv, "--prompt", "Why?", "--load-cache", tmp_path / "kv").json
    assert loaded["reused_tokens"] > saved["prompt_tokens"] - 12


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--model {tmp}/nothing --prompt a", "nothing is no folder"),
        ("--model {tmp}/cut --prompt a", "truncated"),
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
def test_bad_input_gets_one_line_before_ranks_start(argv, message, folder, tmp_path, capsys):
    (tmp_path / "blank").write_text("\r\n \n")
    (tmp_path / "latin").write_text("café", "latin-1")
    shutil.copytree(folder, tmp_path / "cut")
    (tmp_path / "cut" / "model.safetensors").write_bytes(
        (folder / "model.safetensors").read_bytes()[:-1]
    )
    tiny_model().config.save_pretrained(tmp_path / "bare")
    with pytest.raises(SystemExit) as exit:
        cli.main(["generate", "--model", str(folder), *argv.format(tmp=tmp_path).split()])
    said = exit.value.code if isinstance(exit.value.code, str) else capsys.readouterr().err.strip()
    assert exit.value.code and message in said and "\n" not in said


def test_a_world_that_tp_does_not_divide_is_refused(generate):
    outcome = generate("--prompt", "a", "--tp", 2, ranks=3)
    assert (
        outcome.status
        and outcome.err.startswith("tp-attention: tp=2")
        and "Traceback" not in outcome.err
    )


@pytest.mark.slow
def test_smollm2_gives_transformers_tokens_at_every_size_and_under_torchrun(tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = greedy(model, tokenizer, "Why is the sky blue?", 32)
    argv = [
        "generate",
        "--model",
        SMOL,
        "--prompt",
        "Why is the sky blue?",
        "--max-new-tokens",
        32,
        "--json",
    ]
    for tp in (1, 2, 3, 4):
        assert command(*argv, "--tp", tp).json["token_ids"] == expected
    outcome = finish(
        start(*TORCHRUN, "--standalone", "--nproc-per-node", 2, "-m", "tp_attention", *argv)
    )
    assert json.loads(outcome.out)["token_ids"] == expected


def test_a_single_prompt_takes_a_system_text_a_stop_and_top_k(
    generate, reference, tokenizer, tmp_path
):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]
    new = reference.generate(ids, max_new_tokens=6)[0, -6:]
    text, cut = tokenizer.decode(new), len(tokenizer.decode(new[:3]))
    stop, options = text[cut - 1 : cut + 1], ["--prompt", "Hello", "--system", "Be brief."]
    assert generate(*options, f"--stop={stop}", ranks=2).out == text.partition(stop)[0] + "\n"
    saving = ["--top-k", 1, "--temperature", 9, "--save-cache", tmp_path / "cache", "--json"]
    assert generate(*options, *saving).json["text"] == text
    assert (
        generate("--prompt", "Hello", "--load-cache", tmp_path / "cache", "--json").json["text"]
        == text
    )
    assert "--raw uses none" in generate(*options, "--raw").err
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    assert (
        "--prompts takes one from each line"
        in generate("--prompt-file", tmp_path / "rows.jsonl").err
    )
