import json
import math
from functools import cache, partial
from importlib.util import find_spec

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.launch.commands import command, metrics
from tests.launch.faults import plant
from tests.models import SMOL, close
from tests.targets import cases
from tests.training import assert_trained_alike
from tp_attention.launch import cli
from tp_attention.launch.data_sets.corpus import Corpus
from tp_attention.launch.training.settings import SHIPPED, read_settings

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
needs_peft = pytest.mark.skipif(not find_spec("peft"), reason="needs PEFT")


def history(output):
    rows = metrics(output)
    steps = [[row["loss"], row["grad_norm"]] for row in rows]
    return torch.tensor([*steps, [rows[-1]["eval_loss"], len(rows)]])


def weights(output):
    return load_file(next((output / "final").glob("*model.safetensors")))


def assert_same_weights(found, expected):
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def loss_document_by_document(model, batch):
    losses = []
    for ids, positions, labels in zip(*batch.values(), strict=True):
        documents = (positions == 0).cumsum(0)
        for document in documents.unique():
            is_own = documents == document
            logits = model(ids[is_own][None]).logits[0, :-1]
            targets = labels[is_own][1:]
            each = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
            losses.append(each[targets != -100])
    return torch.cat(losses).mean()


def test_the_first_loss_is_transformers_on_the_replies_alone_and_the_folder_is_whole(
    training, folder, tmp_path
):
    has_tensorboard = bool(find_spec("tensorboard"))
    report_to = "tensorboard" if has_tensorboard else "none"
    result = command(*training, "--json", f"report_to={report_to}", "schedule=linear").json
    rows = metrics(tmp_path / "out")
    rates = torch.tensor([row["learning_rate"] for row in rows])
    close(rates, torch.tensor([2, 4, 4, 3, 2, 1]) / 400)

    token_files = (tmp_path / "out" / "data").glob("*.bin")
    corpus = Corpus(max(token_files, key=lambda path: path.stat().st_size), 96)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = loss_document_by_document(model, corpus.batch(corpus.shuffled(0, 2, 0)))
    close(torch.tensor(rows[0]["loss"]), expected)
    assert transformers.pipeline("text-generation", result["folder"])("Hi", max_new_tokens=1)
    assert any((tmp_path / "out").glob("tensorboard/events*")) == has_tensorboard


@pytest.fixture
def one_process(training, tmp_path_factory):
    """The output of three steps in one process, which only the first test to ask trains."""
    output = tmp_path_factory.getbasetemp() / "three-steps-in-one-process"
    if not (output / "final").exists():
        assert command(*training, "steps=3", f"output={output}", "--json").json["step"] == 3
    return output


@pytest.mark.parametrize(
    "layout",
    [
        "tp=2 sequence_parallel=true activation_checkpointing=true",
        pytest.param("tp=2 fsdp=true", marks=pytest.mark.slow),
        pytest.param("tp=2 deepspeed=zero3.json", marks=needs_deepspeed),
        "--cp 2 sequence_parallel=true offload_activations=true",
        pytest.param("tp=1 cp=2 fsdp=true", marks=pytest.mark.slow),
        pytest.param("tp=1 cp=2 deepspeed=zero3.json", marks=[needs_deepspeed, pytest.mark.slow]),
        pytest.param("tp=4 deepspeed=zero2.json", marks=[needs_deepspeed, pytest.mark.slow]),
    ],
)
def test_every_layout_gives_the_numbers_of_one_process(layout, training, one_process, tmp_path):
    assert command(*training, "steps=3", "--json", *layout.split(), ranks=4).json["step"] == 3
    close(history(tmp_path / "out"), history(one_process))
    close(weights(tmp_path / "out"), weights(one_process))


@pytest.mark.parametrize(
    ("fault", "extra"),
    [
        ("is killed", "precision=bfloat16"),
        pytest.param("is terminated", "lora.r=2", marks=[needs_peft, pytest.mark.slow]),
        pytest.param(
            "is terminated", "deepspeed=zero1.json", marks=[needs_deepspeed, pytest.mark.slow]
        ),
    ],
)
def test_an_interrupted_run_resumes_and_equals_the_unbroken_one_bit_for_bit(
    fault, extra, training, tmp_path
):
    save_every = 2 if fault == "is killed" else 0
    training += ["model_config.attention_dropout=0.2", "steps=5", f"save_every={save_every}", extra]
    assert command(*training, f"output={tmp_path / 'unbroken'}", ranks=2).status == 0
    plant_fault = partial(plant, "backward", fault, tmp_path / "fault")
    stopped = command(*training, ranks=2, before=plant_fault)
    if fault == "is killed":
        assert stopped.status == 1
    else:
        assert "saved at step 4" in stopped.err
    resumed = command(*training, ranks=2)
    assert resumed.status == 0 and " 0/5" not in resumed.err
    assert torch.equal(history(tmp_path / "out"), history(tmp_path / "unbroken"))
    assert_same_weights(weights(tmp_path / "out"), weights(tmp_path / "unbroken"))
    assert "seed differs" in command(*training, "seed=1", ranks=2).err


@cases(
    "ranks layout", gpu_float32=[(2, "sequence_parallel=true")], gpu_bfloat16=[(1, "fsdp=false")]
)
def test_a_run_that_stops_and_resumes_gives_the_numbers_of_the_cpu(
    target, ranks, layout, offline_folder, tmp_path
):
    (tmp_path / "run.yaml").write_text(
        f"model: {offline_folder}\ndata: sample-train.jsonl\neval_data: sample-eval.jsonl\n"
        "sequence_length: 640\nbatch_size: 1\n"
        "learning_rate: 1e-2\nadam_epsilon: 1e-3\nschedule: constant\n"
    )

    def train(name, dtype, *more, **options):
        precision = str(dtype or torch.float32).removeprefix("torch.")
        overrides = [f"output={tmp_path / name}", f"precision={precision}", *more]
        assert command("train", tmp_path / "run.yaml", *overrides, "--json", **options).json
        return history(tmp_path / name), weights(tmp_path / name)

    for steps in (1, 3):
        found = train("ours", target.dtype, f"steps={steps}", layout, ranks=ranks, target=target)
    reference = cache(lambda dtype: train(str(dtype), dtype, "steps=3"))
    assert_trained_alike(target, found, reference, load_file(offline_folder / "model.safetensors"))


def test_muon_steps_the_hidden_matrices_and_resumes_in_another_layout(training, folder, tmp_path):
    training += ["optimizer=muon", "schedule=constant", "warmup_steps=0", "weight_decay=0"]
    training += ["--json"]
    assert command(*training, "steps=1", f"output={tmp_path / 'one'}").json["step"] == 1
    start = load_file(folder / "model.safetensors")
    first = weights(tmp_path / "one")
    matrix = "model.layers.0.mlp.up_proj.weight"
    spectrum = torch.linalg.svdvals(first[matrix] - start[matrix])
    assert spectrum[len(spectrum) // 2] > 0.4 * spectrum[0]  # the update is close to orthogonal
    assert not any(torch.equal(first[name], start[name]) for name in first)

    command(*training, "steps=3", f"output={tmp_path / 'one'}")
    assert command(*training, "steps=1", "tp=3", ranks=3).json["step"] == 1
    assert command(*training, "steps=3", "tp=2", "fsdp=true", ranks=4).json["step"] == 3
    # Muon itself works in bfloat16.
    close(history(tmp_path / "out")[:, 0], history(tmp_path / "one")[:, 0], 2e-3)
    found = weights(tmp_path / "out")
    for name, expected in weights(tmp_path / "one").items():
        update = expected - start[name]
        assert (found[name] - expected).norm() < 0.05 * update.norm(), name
    assert "use fsdp" in command(*training, "deepspeed=zero1.json").err


def test_a_fresh_model_from_a_config_starts_at_chance(training, folder):
    training += [f"model={folder / 'config.json'}", "steps=1", "learning_rate=0", "--json"]
    result = command(*training, ranks=2).json
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    assert abs(result["eval_loss"] - math.log(vocabulary)) < 0.1


def test_yaml_as_people_save_it_reads_like_a_clean_one_and_text_stays_text(tmp_path):
    text = (
        "# é\nmodel: no\ndata:\n- sample-eval.jsonl\n\noutput: 1.10\n"
        "steps: 1e3\nlearning_rate: 1e-4\nfsdp: Yes\n"
        "lora:\n  lora_dropout: 5e-2\n  use_rslora: True\n  bias: none\n"
    )
    (tmp_path / "run.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    overrides = ["lora.target_modules=[q_proj, v_proj]", "tp=2"]
    settings = read_settings(str(tmp_path / "run.yaml"), overrides)
    assert (settings.model, settings.output) == ("no", "1.10")
    assert (settings.steps, settings.learning_rate) == (1000, 1e-4)
    assert (settings.fsdp, settings.tp) == (True, 2)
    assert settings.lora == {
        "lora_dropout": 0.05,
        "use_rslora": True,
        "bias": "none",
        "target_modules": ["q_proj", "v_proj"],
    }


@pytest.mark.parametrize("name", sorted(path.name for path in SHIPPED.glob("*.yaml")))
def test_the_shipped_configurations_are_valid(name):
    settings = read_settings(name, ["data=sample-train.jsonl"])
    assert settings.output.endswith(name.removesuffix(".yaml"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("learning_rte=1", "unknown key 'learning_rte'; did you mean 'learning_rate'"),
        ("tensorboard=true", "unknown key 'tensorboard'; write `report_to: tensorboard`"),
        ("steps=0", "steps must be at least 1"),
        ("steps=1.5", "steps must be a whole number"),
        ("learning_rate=nan", "learning_rate must be a number"),
        ("schedule=steps", "schedule must be one of cosine"),
        ("fsdp=maybe", "fsdp must be true or false"),
        ("data=nothing.txt", "data names nothing.txt"),
        ("dp=3", "batch_size=2 is no multiple"),
        ("tp=7", "exceed the 6 query heads"),
        ("model_config.nonsense=1", "model_config: nonsense"),
        ("model_config.attention_dropout=high", "attention_dropout"),
        ("data={tmp}/bad.jsonl", "bad.jsonl, line 3"),
        pytest.param("lora.rank=2", "lora: ", marks=needs_peft),
        pytest.param(
            "deepspeed={tmp}/ds.json", "sets gradient_clipping to 5", marks=needs_deepspeed
        ),
    ],
)
def test_a_bad_setting_is_refused_by_name_before_ranks_start(change, message, training, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n\n{"text": "b",}\n')
    (tmp_path / "ds.json").write_text(json.dumps({"gradient_clipping": 5}), "utf-8-sig")
    with pytest.raises(SystemExit, match=message):
        cli.main([*map(str, training), change.format(tmp=tmp_path), "--device", "cpu"])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_smollm2_fine_tunes_under_zero_2_and_plain_transformers_loads_it(tmp_path):
    overrides = [f"output={tmp_path}", "deepspeed=zero2.json", "steps=8", "eval_data=null"]
    result = command("train", "smollm2-135m.yaml", *overrides, "--json", ranks=2).json
    chat = [{"role": "user", "content": "What is a gradient?"}]
    for name, has_learned in ((SMOL, False), (result["folder"], True)):
        generate = transformers.pipeline("text-generation", name)
        reply = generate(chat, max_new_tokens=4, do_sample=False)[0]["generated_text"][-1]
        assert reply["content"].startswith("In short") == has_learned
