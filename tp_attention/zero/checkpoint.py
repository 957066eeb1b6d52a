"""Save and load an engine's checkpoints, in place of its own methods.

A checkpoint is tied to its layout, is checked by checksums, and is replaced only by a whole one.
Beside DeepSpeed's files, `LAYOUT_FILE` holds what we need for that.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..parallel.communication.agreement import raise_on_all_ranks, roll_call
from ..parallel.communication.mesh import Mesh
from ..parallel.layers.randomness import generators
from ..parallel.saving.checksums import check_files, checksum, read_versioned, write_manifest
from ..parallel.saving.files import DRAFT, drafting, replacing, write_pickle
from ..parallel.saving.whole import some, whole_tensors
from ..parallel.sharding.inventory import entries
from ..parallel.sharding.model_state import access_to
from ..parallel.training.guards.unsavable import writing_shards
from .compat import copy_recovery_scripts

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

LAYOUT_FILE = "tp_attention.json"
VERSION = 2

# Takes the place of `zero_to_fp32.py` when there are several TP ranks.
_POINTER_SCRIPT = """#!/usr/bin/env python
raise SystemExit(
    "DeepSpeed's script cannot join the shards of a tensor-parallel model. For a run of "
    "`tp-attention train`, use `tp-attention export RUN_FOLDER OUTPUT_FOLDER`. Otherwise load "
    "this checkpoint and call model.save_pretrained."
)
"""


def save(
    engine: "DeepSpeedEngine",
    mesh: Mesh,
    save_dir: str | os.PathLike,
    tag: object = None,
    client_state: dict | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> bool:
    """Do what `engine.save_checkpoint` does, and add the layout, the random state and checksums."""
    roll_call(mesh, mesh.world, "engine.save_checkpoint")
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    folder = Path(save_dir, tag)
    manifest: dict[str, object] = {
        "version": VERSION,
        "layout": _layout(engine, mesh),
        "random": _gather_random_states(mesh),
        "frozen": not exclude_frozen_parameters,
    }
    is_leader = _is_leader(engine, mesh)
    # Only DeepSpeed knows when a save in the background has finished, so then it writes `latest`.
    in_background = engine.checkpoint_engine.is_decoupled()
    left_out = _frozen_names(engine) if exclude_frozen_parameters else set()

    with _writing_drafts(engine, mesh, left_out) as drafts:
        with raise_on_all_ranks(mesh.world):
            folder.mkdir(parents=True, exist_ok=True)
        with writing_shards():  # each TP rank has files of its own
            type(engine).save_checkpoint(
                engine,
                save_dir=str(save_dir),
                tag=tag,
                client_state=client_state or {},
                save_latest=save_latest and in_background,
                exclude_frozen_parameters=exclude_frozen_parameters,
            )
        manifest["checksums"] = _gather_checksums(drafts, mesh)
        with raise_on_all_ranks(mesh.world):
            if is_leader:
                write_manifest(folder / LAYOUT_FILE, manifest)

    with raise_on_all_ranks(mesh.world):
        if is_leader and engine.zero_optimization():
            _write_scripts(engine, mesh, Path(save_dir))
        if is_leader and save_latest and not in_background:
            with replacing(Path(save_dir, "latest")) as draft:
                draft.write_text(tag)
    return True


def load(
    engine: "DeepSpeedEngine",
    mesh: Mesh,
    load_dir: str | os.PathLike,
    tag: object = None,
    *args: object,
    **kwargs: object,
) -> tuple:
    """Check the files, do what `engine.load_checkpoint` does, and restore the random state."""
    saved: dict[str, Any] = {}
    with raise_on_all_ranks(mesh.world):
        if tag is None:
            tag = latest_tag(Path(load_dir))
        folder = Path(load_dir, str(tag))
        if (folder / LAYOUT_FILE).exists():  # DeepSpeed alone may have saved it
            saved = read_layout(folder)
            _check_layout(engine, mesh, folder, saved["layout"])
            _check_share_of_files(engine, mesh, folder, saved.get("checksums", {}))

    has_frozen_weights = saved.get("frozen", True)
    if not has_frozen_weights and not args:
        kwargs.setdefault("custom_load_fn", partial(_load_trained, _frozen_names(engine)))
    result = type(engine).load_checkpoint(engine, str(load_dir), tag, *args, **kwargs)
    if saved and not kwargs.get("load_module_only"):
        _restore_random_state(mesh, saved["random"])
    return result


def save_whole_weights(
    engine: "DeepSpeedEngine",
    mesh: Mesh,
    save_dir: str | os.PathLike,
    save_filename: str = "pytorch_model.bin",
    exclude_frozen_parameters: bool = False,
) -> bool:
    """Write whole weights, where the engine's own `save_16bit_model` writes one rank's shards."""
    roll_call(mesh, mesh.world, "engine.save_16bit_model")
    wanted = entries(engine)
    if exclude_frozen_parameters:
        frozen = {id(each) for each in engine.module.parameters() if not each.requires_grad}
        wanted = [entry for entry in wanted if id(entry.tensor) not in frozen]
    state = {}
    for name, tensor in whole_tensors(wanted, mesh, access_to(engine).read):
        if mesh.rank == 0:
            state[name] = tensor.to("cpu", copy=True)
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0:
            write_pickle(state, Path(save_dir, save_filename))
    return True


def latest_tag(folder: Path) -> str | None:
    """Return the name of the latest DeepSpeed checkpoint in `folder`, or None if it has none."""
    latest = folder / "latest"
    if not latest.exists():
        return None
    tag = latest.read_text(errors="replace").strip()
    if not (tag and os.path.isdir(folder / tag)):
        raise FileNotFoundError(f"{latest} names {tag!r}, which is no checkpoint there")
    return tag


def read_layout(folder: Path) -> dict[str, Any]:
    """Read the `LAYOUT_FILE` in the folder of a tag."""
    saved = read_versioned(folder / LAYOUT_FILE, "layout", VERSION)
    if "layout" not in saved or "random" not in saved:
        raise ValueError(
            f"{folder / LAYOUT_FILE} is damaged: it lacks the layout or the random state"
        )
    return saved


def is_unfinished(folder: Path) -> bool:
    """Whether the folder of a tag holds nothing but what a killed save has left."""
    return all(DRAFT in path.name for path in folder.iterdir())


class _Drafts:
    """Takes DeepSpeed's writes, and puts each file under a temporary name.

    It keeps a failure for later, since the other ranks are on their way to a barrier.
    """

    def __init__(self, left_out: set[str]) -> None:
        self.left_out = left_out
        self.paths: dict[Path, Path] = {}  # from a file's name to its draft's
        self.failure: OSError | None = None

    def write(self, state_dict: dict[str, Any], path: str) -> None:
        # DeepSpeed would keep a frozen weight under the second of two tied names.
        weights = state_dict.get("module") or {}
        for name in self.left_out & weights.keys():
            del weights[name]
        draft = Path(path + DRAFT)
        self.paths[Path(path)] = draft
        try:
            write_pickle(state_dict, draft)
        except OSError as error:
            self.failure = OSError(str(error).replace(DRAFT, ""))

    def checksums(self) -> dict[str, str]:
        if self.failure:
            raise self.failure
        return {path.name: checksum(draft) for path, draft in self.paths.items()}


@contextmanager
def _writing_drafts(engine: "DeepSpeedEngine", mesh: Mesh, left_out: set[str]) -> Iterator[_Drafts]:
    """Make the engine write drafts, which take their real names only if the body ends normally."""
    from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

    drafts = _Drafts(left_out)
    writer = engine.checkpoint_engine
    if type(writer) is TorchCheckpointEngine:  # DeepSpeed's optional writers are left alone
        writer.save = drafts.write
    try:
        yield drafts
        with raise_on_all_ranks(mesh.world):
            for path, draft in drafts.paths.items():
                draft.replace(path)
    finally:
        vars(writer).pop("save", None)
        for draft in drafts.paths.values():
            draft.unlink(missing_ok=True)


def _is_leader(engine: "DeepSpeedEngine", mesh: Mesh) -> bool:
    """Whether this rank writes the files that a checkpoint's folder has only once."""
    if engine.use_node_local_storage():
        return engine.local_rank == 0
    return mesh.rank == 0


def _layout(engine: "DeepSpeedEngine", mesh: Mesh) -> str:
    stage = int(engine.zero_optimization_stage())
    return f"TP {mesh.tp_size} x DP {mesh.dp_cp.size} under ZeRO-{stage}"


def _check_layout(engine: "DeepSpeedEngine", mesh: Mesh, folder: Path, saved_layout: str) -> None:
    layout = _layout(engine, mesh)
    if saved_layout != layout:
        raise ValueError(
            f"{folder} was saved at {saved_layout}, and this is {layout}; to change the layout, "
            "start from whole weights: `tp-attention export` gives those, or save_pretrained at "
            "the old layout"
        )


def _gather_checksums(drafts: _Drafts, mesh: Mesh) -> dict[str, str]:
    with raise_on_all_ranks(mesh.world):
        own = drafts.checksums()
    checksums: dict[str, str] = {}
    for of_one_rank in mesh.world.gather_objects(own):
        checksums |= of_one_rank
    return checksums


def _check_share_of_files(
    engine: "DeepSpeedEngine", mesh: Mesh, folder: Path, checksums: dict[str, str]
) -> None:
    """Check this rank's share of the files, so that each file is read once."""
    names = list(checksums)
    if not engine.use_node_local_storage():
        names = names[mesh.rank :: mesh.size]
    elif engine.local_rank == 0:
        names = [name for name in names if (folder / name).exists()]
    else:
        names = []
    check_files(folder, {name: checksums[name] for name in names})


def _gather_random_states(mesh: Mesh) -> list[dict[str, str]]:
    """Return the random state of each TP group, by type of device, as hexadecimal text."""
    own = {
        device_type: generator.get_state().numpy().tobytes().hex()
        for device_type, generator in generators(mesh.device).items()
    }
    return mesh.world.gather_objects(own)[:: mesh.tp_size]


def _restore_random_state(mesh: Mesh, states: list[dict[str, str]]) -> None:
    own = states[mesh.dp_rank * mesh.cp_size]  # that of the replica's first TP group
    for device_type, generator in generators(mesh.device).items():
        if state := own.get(device_type):
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))


def _frozen_names(engine: "DeepSpeedEngine") -> set[str]:
    parameters = engine.module.named_parameters(remove_duplicate=False)
    return {name for name, parameter in parameters if not parameter.requires_grad}


def _load_trained(frozen: set[str], src: dict[str, Any], dst: torch.nn.Module) -> None:
    """Load strictly, but for the `frozen` parameters. DeepSpeed passes `src` and `dst` by name."""
    missing, unexpected = dst.load_state_dict(src, strict=False)
    differing = unexpected + [name for name in missing if name not in frozen]
    if differing:
        raise ValueError(
            f"this is another model's checkpoint: only one of the two has {some(differing)}"
        )


def _write_scripts(engine: "DeepSpeedEngine", mesh: Mesh, folder: Path) -> None:
    with drafting(folder) as draft:
        copy_recovery_scripts(engine, draft)
        if mesh.tp_size > 1:
            for script in draft.iterdir():
                script.write_text(_POINTER_SCRIPT)
