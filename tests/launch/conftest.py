import pytest


@pytest.fixture
def training(folder, tmp_path):
    """The arguments of a short run on the shipped sample."""
    (tmp_path / "run.yaml").write_text(
        f"model: {folder}\ndata: sample-train.jsonl\neval_data: sample-eval.jsonl\noutput: {tmp_path / 'out'}\n"
        "steps: 6\nsequence_length: 96\nbatch_size: 2\nlearning_rate: 1e-2\nadam_epsilon: 1e-3\nwarmup_steps: 2\n"
        "save_every: 2\n"
    )
    return ["train", tmp_path / "run.yaml"]
