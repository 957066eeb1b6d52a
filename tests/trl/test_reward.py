"""Our `RewardTrainer` against TRL's own in one process."""

from importlib.util import find_spec

import pytest
import torch
import transformers

import tp_attention as tpa
from tests.models import close
from tests.ranks import run_ranks
from tests.trl.runs import SHORT_RUN, history_of
from tests.trl.test_supervised import PAIRS

pytestmark = pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
KIND = transformers.AutoModelForSequenceClassification


def train(mesh, folder, output):
    import datasets
    import peft
    import trl

    from tp_attention.trl import RewardTrainer

    found = {}
    pairs = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS]
    rows = datasets.Dataset.from_list(pairs)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="SEQ_CLS")
    for name, adapter in (("whole", None), ("LoRA", lora)):
        if mesh.size > 1:
            trainer_class = RewardTrainer
            model = tpa.from_pretrained(folder, mesh, model_class=KIND, num_labels=1)
        else:
            trainer_class = trl.RewardTrainer
            model = KIND.from_pretrained(folder, num_labels=1)
        arguments = trl.RewardConfig(
            str(output),
            max_steps=3,
            per_device_train_batch_size=4 // mesh.dp_size,
            **SHORT_RUN,
        )
        trainer = trainer_class(model, arguments, train_dataset=rows, peft_config=adapter)
        trainer.train()
        found |= {(name, key): value for key, value in history_of(trainer).items()}

        trainer.save_model(output / name)
        mesh.world.gather_objects(None)
        if adapter is None:
            loaded = KIND.from_pretrained(output / name)
        else:
            loaded = peft.PeftModel.from_pretrained(KIND.from_pretrained(folder), output / name)
        found[name, "saved"] = loaded(input_ids=torch.arange(5, 12)[None]).logits.detach()
    return found


@pytest.mark.slow
def test_losses_metrics_and_the_saved_model_match_one_process(offline_folder, tmp_path):
    folder = tmp_path / "model"
    KIND.from_pretrained(offline_folder, num_labels=1).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(offline_folder).save_pretrained(folder)
    expected = run_ranks(1, train, folder, tmp_path / "one")[0]
    close(run_ranks(3, train, folder, tmp_path / "three")[-1], expected)
    close(run_ranks(4, train, folder, tmp_path / "four", tp=2)[-1], expected)
