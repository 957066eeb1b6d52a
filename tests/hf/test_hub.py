import json
import shutil
import sys

import pytest
from huggingface_hub import snapshot_download

import tp_attention as tpa
from tests.launch.commands import finish, start
from tests.models import SMOL, close, tiny_model

OFFLINE = """
import sys, tp_attention as tpa
model = tpa.from_pretrained(sys.argv[1], tpa.Mesh(), cache_dir=sys.argv[2])
print(model.config.num_attention_heads)
"""


def cache_a_small_model(tmp_path):
    snapshot = snapshot_download(
        SMOL, allow_patterns=["config.json"], cache_dir=tmp_path
    )  # and the list of files
    tiny_model().save_pretrained(tmp_path / "small")
    shutil.copytree(tmp_path / "small", snapshot, dirs_exist_ok=True)


def test_a_cached_model_loads_offline_though_its_repository_has_files_that_were_never_fetched(
    tmp_path,
):
    cache_a_small_model(tmp_path)
    options = {
        "cache_dir": tmp_path,
        "local_files_only": True,
        "token": False,
        "trust_remote_code": False,
    }
    close(
        tpa.full_state_dict(tpa.from_pretrained(SMOL, tpa.Mesh(), **options)),
        dict(tiny_model().state_dict()),
    )
    with pytest.raises(FileNotFoundError, match="the hub did not provide it"):
        tpa.from_pretrained(SMOL, tpa.Mesh(), **options | {"cache_dir": tmp_path / "small"})


@pytest.mark.slow
def test_so_it_does_under_hf_hub_offline(tmp_path):
    cache_a_small_model(tmp_path)
    assert (
        finish(start(sys.executable, "-c", OFFLINE, SMOL, tmp_path, HF_HUB_OFFLINE="1")).json == 6
    )


def test_a_subfolder_loads_and_trusting_code_is_refused_only_where_there_is_some(tmp_path):
    tiny_model().save_pretrained(tmp_path / "inner")
    assert (
        tpa.from_pretrained(
            tmp_path, tpa.Mesh(), subfolder="inner", trust_remote_code=True
        ).config.hidden_size
        == 36
    )
    config = tmp_path / "inner" / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"auto_map": {"AutoModel": "own.Model"}})
    )
    with pytest.raises(ValueError, match="code of its own"):
        tpa.from_pretrained(tmp_path, tpa.Mesh(), subfolder="inner", trust_remote_code=True)
