"""A small GRPO run, as ours on any mesh and as TRL's own in one process."""

import transformers

import tp_attention as tpa
from tests.trl.runs import SHORT_RUN

PROMPTS = ["the sky is", "why", "green grass grows where", "a", "no, not so", "blue sea"] * 2
ROWS_IN_ROUND = 12  # three groups, so that two replicas share the second


def checksum(completions, **_):
    return [sum(map(ord, text)) % 5 / 2 for text in completions]


def make_trainer(mesh, folder, output, *, own=True, lora=False, rewards=checksum, **options):
    import datasets
    import peft
    import trl

    from tp_attention.trl import GRPOTrainer

    model = options.pop("model", None)
    if model is None and own:
        model = tpa.from_pretrained(folder, mesh)
    elif model is None:
        (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
        model = getattr(transformers, architecture).from_pretrained(folder)
    defaults = SHORT_RUN | {
        "max_steps": 2,
        "num_generations": 4,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 4 // mesh.dp_size,
        "per_device_eval_batch_size": 4 // mesh.dp_size,
        "max_completion_length": 7,
        "temperature": 0.7,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "use_cpu": mesh.device.type == "cpu",
    }
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS})
    return (GRPOTrainer if own else trl.GRPOTrainer)(
        model,
        rewards,
        trl.GRPOConfig(str(output), **defaults | options),
        train_dataset=rows,
        eval_dataset=rows.select(range(2)),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder, padding_side="left"),
        peft_config=peft.LoraConfig(r=2, target_modules="all-linear") if lora else None,
    )


def weights_of(trainer):
    return {name: x.cpu() for name, x in tpa.full_state_dict(trainer.model).items()}
