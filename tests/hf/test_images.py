"""Multimodal models, against transformers on one process."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import tp_attention as tpa
from tests.hf.test_hybrids import checked, labelled, trained
from tests.launch.commands import command
from tests.models import cast, close, gradients, left_padded, tokens
from tests.ranks import run_ranks
from tests.recent import WRAPPERS, multimodal_model, sharded_pair, with_images
from tests.targets import Exhaustive, Slow, cases, sampled
from tests.training import adam, fit
from tp_attention.launch.images import read_image

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The heads of Qwen3-VL-8B, Gemma 3 at 4B and Mistral Small 3.1, whose towers all have 16.
_SIXTEEN_HEADS = {"hidden_size": 128, "num_attention_heads": 16}
PUBLISHED = {
    "qwen3_vl": {
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tower": {"hidden_size": 128, "num_heads": 16},
    },
    "gemma3": {
        "hidden_size": 32,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "tower": _SIXTEEN_HEADS,
    },
    "mistral3": {"num_attention_heads": 32, "num_key_value_heads": 8, "tower": _SIXTEEN_HEADS},
}
GREEDY = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}


def generated(model, inputs, **options):
    return torch.stack(model.generate(**inputs, **GREEDY, **options).logits)


def everything(mesh, target, name, changes, folder):
    reference = multimodal_model(name, **changes)
    model = target.put(tpa.from_pretrained(folder / "in", mesh))
    assert type(model) is type(reference)
    model.save_pretrained(folder / "out")
    target = checked(target)
    cache = tpa.ShardedCache(model, 20, 2)
    # The second has the same ids and other images. The last must not take their positions.
    for inputs in (with_images(name), with_images(name, seed=1), left_padded(13)):
        on_device = target.put(inputs)
        target.check(
            trained(model, on_device, tpa.full_gradients),
            lambda dtype, inputs=inputs: trained(cast(reference, dtype), inputs, gradients),
        )
        if not target.is_narrow:  # where a token could tip
            for each in (None, cache):
                actual = generated(model, on_device, past_key_values=each)
                target.check(actual, lambda _, inputs=inputs: generated(reference, inputs))
    return [name for name, layer in model.named_modules() if getattr(layer, "shards", None)]


@cases(
    "ranks name is_published",
    [(3, name, False) for name in ("qwen3_vl", "gemma3", "idefics3")]
    + [Slow((3, name, False)) for name in ("qwen3_5", "gemma4", "gemma4_large", "mistral3")]
    + [Exhaustive((3, name, False)) for name in ("qwen3_5_moe", "qwen3_vl_moe", "smolvlm")]
    + [Exhaustive((3, "gemma4_unified", False))]
    + [Exhaustive((ranks, name, True)) for ranks in (3, 5, 8) for name in PUBLISHED],
    gpu=[(1, "qwen3_5", False)],
    gpu_float32=[(2, "gemma3", False)],
)
def test_it_loads_whole_sees_images_and_saves_whole(target, ranks, name, is_published, tmp_path):
    changes = PUBLISHED[name] if is_published else {}
    reference = multimodal_model(name, **changes)
    reference.save_pretrained(tmp_path / "in")
    sharded = target.run(ranks, everything, name, changes, tmp_path)[0]
    has_sharded_tower = any("vis" in path for path in sharded)
    assert has_sharded_tower == (ranks > 1 and not name.startswith("gemma4"))
    if target.dtype is None:
        saved = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
        close(dict(saved.state_dict()), dict(reference.state_dict()))


def at_full_size(mesh, name):
    config = transformers.AutoConfig.for_model(name, vision_config={})
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    whole = model.num_parameters()
    tpa.parallelize(model.to("meta"), mesh)
    return sum(parameter.numel() for parameter in model.parameters()) / whole


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(WRAPPERS.keys() - {"gemma4_large"}))
def test_the_probe_admits_the_published_size(name):
    assert max(run_ranks(2, at_full_size, name)) < 0.6


def split_rows(mesh, name):
    model, reference = sharded_pair(mesh, multimodal_model(name), sequence_parallel=True)
    inputs = with_images(name)
    losses = [each.train()(**labelled(inputs)).loss for each in (model, reference)]
    for loss in losses:
        loss.backward()
    close(*losses)
    close(tpa.full_gradients(model), gradients(reference), 1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_vl",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma3", "gemma4", "qwen3_5")),
    ],
)
def test_images_go_through_context_and_sequence_parallelism(name):
    run_ranks(4, split_rows, name, cp=2)


@torch.no_grad()
def by_hand(mesh):
    model, reference = sharded_pair(mesh, multimodal_model("qwen3_vl"))
    inputs = with_images("qwen3_vl")
    found = []
    for each, cache in ((model, tpa.ShardedCache(model, 20, 2)), (reference, None)):
        cache = each(**inputs, past_key_values=cache).past_key_values
        found.append(each(tokens(2, 1), past_key_values=cache).logits[0])
    close(*found)

    prompt = tokens(1, 6)
    (completion,) = tpa.Engine(model, 32).generate(prompt.tolist(), 3)
    assert completion.token_ids == reference.generate(prompt, max_new_tokens=3)[0, 6:].tolist()
    with pytest.raises(ValueError, match="ranks disagree on pixel_values"):
        model(**with_images("qwen3_vl", seed=mesh.rank))


def test_a_loop_of_ones_own_keeps_the_images_positions_and_an_engine_takes_text():
    run_ranks(2, by_hand)


def with_momentum(model):
    """Its state matters to the next step, and unlike Adam it does not magnify rounding."""
    return torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9)


def step_on_images(model, optimizer, name, seed):
    model.train()(**labelled(with_images(name, seed))).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def one_step(mesh, name, step, folder):
    model = tpa.data_parallel(tpa.from_pretrained(folder / "start", mesh), mesh, shard=True)
    optimizer = with_momentum(model)
    if step:
        tpa.load_checkpoint(folder / "checkpoint", model, optimizer)
    step_on_images(model, optimizer, name, step)
    tpa.save_checkpoint(folder / "checkpoint", model, optimizer)
    model.save_pretrained(folder / "end")


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(WRAPPERS))
def test_a_run_on_images_goes_on_in_another_layout(name, tmp_path):
    reference = multimodal_model(name)
    reference.save_pretrained(tmp_path / "start")
    run_ranks(4, one_step, name, 0, tmp_path, tp=2)
    run_ranks(3, one_step, name, 1, tmp_path)
    optimizer = with_momentum(reference)
    for step in range(2):
        step_on_images(reference, optimizer, name, step)
    saved = type(reference).from_pretrained(tmp_path / "end")
    close(dict(saved.state_dict()), dict(reference.state_dict()))


def stored_for_text(mesh, folder, model_class):
    """Write a checkpoint and a cache for the text model, or go on from them with the whole one."""
    model = tpa.from_pretrained(folder / "model", mesh, model_class=model_class)
    wrapped = tpa.data_parallel(model, mesh)
    optimizer = adam(wrapped)
    cache = tpa.ShardedCache(model, 12)
    if model_class:
        fit(wrapped, optimizer, range(1), mesh)
        tpa.save_checkpoint(folder / "checkpoint", wrapped, optimizer)
        with torch.no_grad():
            model.eval()(tokens(1, 8), past_key_values=cache)
        cache.save(folder / "cache")
    else:
        tpa.load_checkpoint(folder / "checkpoint", wrapped, optimizer)
        cache.load(folder / "cache")
    with torch.no_grad():
        logits = model.eval()(tokens(1, 2), past_key_values=cache).logits
    return {"logits": logits, "history": fit(wrapped, optimizer, range(1, 3), mesh)}


def test_what_was_stored_for_the_text_model_goes_on_in_the_whole_one(tmp_path):
    multimodal_model("gemma3").save_pretrained(tmp_path / "model")
    expected = run_ranks(2, stored_for_text, tmp_path, AutoModelForCausalLM)[0]
    close(run_ranks(4, stored_for_text, tmp_path, None, tp=2)[0], expected, 1e-4)


def one_row(seed):
    return {name: x[:1] for name, x in with_images("gemma3", seed).items()}


def collate(rows):
    batch = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
    return batch | {"labels": batch["input_ids"]}


def with_trainer(mesh, folder):
    model = multimodal_model("gemma3")
    kind = transformers.Trainer
    if mesh.tp_size > 1:
        model = tpa.parallelize(model, mesh)
        kind = tpa.Trainer
    options = {"max_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=2, **options)
    trainer = kind(model, arguments, collate, [one_row(seed) for seed in range(4)])
    trainer.train()
    trainer.save_model()


@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
def test_trainer_tunes_the_tower_and_the_text_model_as_on_one_device(tmp_path):
    for ranks in (1, 3):
        run_ranks(ranks, with_trainer, tmp_path / str(ranks))
    saved = [AutoModelForImageTextToText.from_pretrained(tmp_path / name) for name in "31"]
    close(*(dict(model.state_dict()) for model in saved), 1e-4)


def unknown_wrapper(mesh, folder):
    text = transformers.LlamaConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    tower = transformers.CLIPVisionConfig(hidden_size=24, num_hidden_layers=1)
    config = transformers.LlavaConfig(vision_config=tower, text_config=text)
    model = transformers.LlavaForConditionalGeneration(config)
    tpa.parallelize(model.model.language_model, mesh)
    with pytest.raises((ValueError, TypeError, RuntimeError), match="shard"):
        model.save_pretrained(folder / str(mesh.rank))
    assert not list(folder.glob("*/*.safetensors"))


def test_a_wrapper_that_we_do_not_know_cannot_save_one_ranks_shards(tmp_path):
    run_ranks(2, unknown_wrapper, tmp_path)


def drawing():
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), fill="red")
    return image


@pytest.mark.parametrize("form", ["clear", "clear palette", "16 bits", "turned", "CMYK", "one bit"])
def test_a_picture_is_read_as_a_viewer_shows_it(form, tmp_path):
    Image = pytest.importorskip("PIL.Image")
    grey = np.full((4, 6), 255, np.uint8)
    grey[0, :2] = 0 if form in ("clear", "clear palette", "one bit") else 100
    plain = Image.fromarray(grey)
    path = tmp_path / ("picture.tiff" if form == "CMYK" else "picture.png")
    if form == "clear":  # black everywhere, as drawing programs leave it
        Image.fromarray(np.dstack([0 * grey, 255 - grey])).convert("RGBA").save(path)
    elif form == "clear palette":
        indexed = Image.fromarray(grey // 255).convert("P")
        indexed.putpalette([0] * 6)
        indexed.save(path, transparency=1)
    elif form == "16 bits":
        Image.fromarray(grey.astype(np.uint16) * 257).save(path)
    elif form == "turned":
        exif = Image.Exif()
        exif[274] = 6  # the orientation: to be turned clockwise
        plain.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    else:
        plain.convert("CMYK" if form == "CMYK" else "1").save(path)
    assert np.array_equal(read_image(path), np.dstack([grey] * 3))


@pytest.fixture(scope="module")
def smol_vlm(tmp_path_factory):
    """SmolVLM, set to see a picture as one tile, since it would enlarge it to seventeen."""
    from huggingface_hub import snapshot_download

    folder = tmp_path_factory.mktemp("smol_vlm")
    source = snapshot_download(SMOL_VLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    for path in Path(source).glob("*.*"):
        (folder / path.name).symlink_to(path)
    settings = folder / "preprocessor_config.json"
    changed = json.loads(settings.read_text()) | {"do_image_splitting": False}
    settings.unlink()
    settings.write_text(json.dumps(changed))
    return folder


@pytest.mark.slow
def test_smolvlm_describes_a_drawing_with_transformers_tokens(smol_vlm, tmp_path):
    drawing().save(tmp_path / "circle.png")
    question = "What is in this picture?"
    processor = transformers.AutoProcessor.from_pretrained(smol_vlm)
    content = [{"type": "image", "image": drawing()}, {"type": "text", "text": question}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    reference = AutoModelForImageTextToText.from_pretrained(smol_vlm, dtype=torch.float32)
    expected = reference.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]

    argv = ["generate", "--model", smol_vlm, "--prompt", question, "--max-new-tokens", 16, "--json"]
    for ranks in (2, 4):
        result = command(*argv, "--image", tmp_path / "circle.png", ranks=ranks).json
        assert result["token_ids"] == expected.tolist()
    assert "red" in result["text"].lower()
    assert "cannot be read as an image" in command(*argv, "--image", smol_vlm / "config.json").err


def with_sft(mesh, folder, output):
    import datasets
    import trl

    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config.num_hidden_layers = config.vision_config.num_hidden_layers = 1
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    kind = trl.SFTTrainer
    if mesh.tp_size > 1:
        from tp_attention.trl import SFTTrainer as kind

        model = tpa.parallelize(model, mesh)
    chat = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "A dot."}]
    rows = datasets.Dataset.from_list([{"messages": chat, "images": [drawing()]}] * 2)
    options = {"max_steps": 2, "logging_steps": 1, "use_cpu": True, "bf16": False}
    arguments = trl.SFTConfig(output, per_device_train_batch_size=1, save_strategy="no", **options)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    trainer = kind(model, arguments, train_dataset=rows, processing_class=processor)
    trainer.train()
    return torch.tensor([[row["loss"], row["grad_norm"]] for row in trainer.state.log_history[:2]])


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
def test_sft_on_images_equals_trls_own(smol_vlm, tmp_path):
    close(*(run_ranks(ranks, with_sft, smol_vlm, tmp_path)[0] for ranks in (2, 1)), 1e-3)
