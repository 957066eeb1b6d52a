"""llama.cpp as a peer: its file of a Llama's weights, its logits, and its own benchmark's times.

Its programs must be on the PATH. conda-forge has them as `llama.cpp=*=cpu*`.
"""

import json
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import check
from tp_attention.launch.measuring.timing import DECODE_STEPS

THREADS = 2
_FLOAT16_TOLERANCE = 1e-2  # it stores K and V in float16, and its benchmark has no wider cache


def is_installed() -> bool:
    return bool(shutil.which("llama-bench") and shutil.which("llama-debug") and find_spec("gguf"))


class LlamaCpp:
    """Holds the weights of transformers' `model`, and is checked against it."""

    def __init__(self, model: Any, folder: Path, tolerance: float) -> None:
        self._file = folder / "model.gguf"
        _write_gguf(model, self._file)
        self._options = ["-m", self._file, "-t", THREADS]
        tolerance = max(tolerance, _FLOAT16_TOLERANCE)
        for flash in ("off", "on"):
            ids, logits = self._logits(folder, flash)
            with torch.no_grad():
                check("llama.cpp", logits, model(ids[None]).logits[0, -1], tolerance)

    def time_decode(self, context: int, repeats: int = 1) -> list[float]:
        """Return the seconds of a step, for each repeat. The context is first computed, once."""
        seconds = self._bench("-fa", 0, "-d", context, "-p", 0, "-n", DECODE_STEPS, "-r", repeats)
        return [each / DECODE_STEPS for each in seconds]

    def time_prefill(self, tokens: int) -> list[float]:
        return self._bench("-fa", 1, "-p", tokens, "-n", 0, "-r", 1)

    def _bench(self, *options: object) -> list[float]:
        (result,) = json.loads(self._run("llama-bench", "-o", "json", *options))
        return [nanoseconds / 1e9 for nanoseconds in result["samples_ns"]]

    def _logits(self, folder: Path, flash: str) -> tuple[Tensor, Tensor]:
        """Return the tokens of some text, and the logits after them."""
        saving = ["--save-logits", "--logits-output-dir", folder]
        self._run("llama-debug", "-p", "The sky is blue", "-c", 256, "-fa", flash, *saving)
        ids = np.fromfile(folder / "llamacpp-model-tokens.bin", np.int32)
        logits = np.fromfile(folder / "llamacpp-model.bin", np.float32)
        return torch.from_numpy(ids).long(), torch.from_numpy(logits)

    def _run(self, program: str, *options: object) -> str:
        command = [program, *map(str, [*self._options, *options])]
        environment = os.environ | {"OMP_NUM_THREADS": str(THREADS)}
        done = subprocess.run(command, env=environment, capture_output=True, errors="replace")
        if done.returncode:
            raise ValueError(f"{program} failed: {done.stderr[-2000:]}")
        return done.stdout


def _write_gguf(model: Any, path: Path) -> None:
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    # The weights are random, so any vocabulary does. This one spells a text in bytes.
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [f"<{index}>" for index in range(len(tokens), config.vocab_size)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE pairs adjacent channels
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        kind = gguf.GGMLQuantizationType.F32
        if weight.ndim == 2 and model.dtype == torch.bfloat16:
            kind = gguf.GGMLQuantizationType.BF16
        values = gguf.quantize(weight.numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
