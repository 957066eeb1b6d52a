"""An engine's own checkpoints: tied to their layout, checked by checksum, and replaced only by whole ones."""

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

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

LAYOUT_FILE, VERSION = "tp_attention.json", 2
_POINTER = """raise SystemExit(
    "DeepSpeed's script cannot join the shards of a tensor-parallel model. For a run of `tp-attention train`, use "
    "`tp-attention export RUN_FOLDER OUTPUT_FOLDER`. Otherwise load this checkpoint and call model.save_pretrained."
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
    """DeepSpeed's checkpoint, with the layout, the random state and checksums beside it."""
    roll_call(mesh, mesh.world, "engine.save_checkpoint")
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    own = {
        kind: generator.get_state().numpy().tobytes().hex()
        for kind, generator in generators(mesh.device).items()
    }
    manifest: dict[str, object] = {"version": VERSION, "layout": _layout(engine, mesh)}
    manifest["random"] = mesh.world.gather_objects(own)[:: mesh.tp_size]
    manifest["frozen"] = not exclude_frozen_parameters
    leads = engine.local_rank == 0 if engine.use_node_local_storage() else mesh.rank == 0
    in_background = (
        engine.checkpoint_engine.is_decoupled()
    )  # then only DeepSpeed knows when it has finished

    with _diverted(
        engine, mesh, _frozen_names(engine) if exclude_frozen_parameters else set()
    ) as drafts:
        arguments = (client_state or {}, save_latest and in_background, exclude_frozen_parameters)
        with raise_on_all_ranks(mesh.world):
            Path(save_dir, tag).mkdir(parents=True, exist_ok=True)
        with writing_shards():  # each TP rank has files of its own
            type(engine).save_checkpoint(engine, str(save_dir), tag, *arguments)
        with raise_on_all_ranks(mesh.world):
            checksums = drafts.checksums()
        manifest["checksums"] = {
            k: v for each in mesh.world.gather_objects(checksums) for k, v in each.items()
        }
        with raise_on_all_ranks(mesh.world):
            if leads:
                write_manifest(Path(save_dir, tag, LAYOUT_FILE), manifest)
    with raise_on_all_ranks(mesh.world):
        if leads and engine.zero_optimization():
            _leave_scripts(engine, mesh, Path(save_dir))
        if leads and save_latest and not in_background:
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
    with raise_on_all_ranks(mesh.world):
        tag = latest_tag(Path(load_dir)) if tag is None else tag
        folder = Path(load_dir, str(tag))
        saved = (
            read_layout(folder) if (folder / LAYOUT_FILE).exists() else {}
        )  # DeepSpeed alone may have saved it
        if saved and saved["layout"] != _layout(engine, mesh):
            raise ValueError(
                f"{folder} was saved at {saved['layout']}, and this is {_layout(engine, mesh)}; to change the layout, "
                "start from whole weights: `tp-attention export` gives those, or save_pretrained at the old layout"
            )
        files = list(saved.get("checksums", {}).items())
        if engine.use_node_local_storage():
            check_files(
                folder, {k: v for k, v in files if engine.local_rank == 0 and (folder / k).exists()}
            )
        else:
            check_files(folder, dict(files[mesh.rank :: mesh.size]))
    if not saved.get("frozen", True) and not args:
        kwargs.setdefault("custom_load_fn", partial(_load_trained, _frozen_names(engine)))
    result = type(engine).load_checkpoint(engine, str(load_dir), tag, *args, **kwargs)
    if saved and not kwargs.get("load_module_only"):
        for kind, generator in generators(mesh.device).items():
            if state := saved["random"][mesh.dp_rank * mesh.cp_size].get(kind):
                generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    return result


def save_whole_weights(
    engine: "DeepSpeedEngine",
    mesh: Mesh,
    save_dir: str | os.PathLike,
    save_filename: str = "pytorch_model.bin",
    exclude_frozen_parameters: bool = False,
) -> bool:
    """`engine.save_16bit_model`, whose own version writes one rank's shards."""
    roll_call(mesh, mesh.world, "engine.save_16bit_model")
    frozen = {
        id(p)
        for p in engine.module.parameters()
        if exclude_frozen_parameters and not p.requires_grad
    }
    found = [entry for entry in entries(engine) if id(entry.tensor) not in frozen]
    tensors = whole_tensors(found, mesh, access_to(engine).read)
    state = {name: tensor.to("cpu", copy=True) for name, tensor in tensors if mesh.rank == 0}
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0:
            write_pickle(state, Path(save_dir, save_filename))
    return True


def latest_tag(folder: Path) -> str | None:
    if not (latest := folder / "latest").exists():
        return None
    tag = latest.read_text(errors="replace").strip()
    if not (tag and os.path.isdir(folder / tag)):
        raise FileNotFoundError(f"{latest} names {tag!r}, which is no checkpoint there")
    return tag


def read_layout(folder: Path) -> dict[str, Any]:
    saved = read_versioned(folder / LAYOUT_FILE, "layout", VERSION)
    if not {"layout", "random"} <= saved.keys():
        raise ValueError(
            f"{folder / LAYOUT_FILE} is damaged: it lacks the layout or the random state"
        )
    return saved


def is_unfinished(folder: Path) -> bool:
    """Whether this folder of a tag holds nothing but what a killed save has left."""
    return all(DRAFT in path.name for path in folder.iterdir())


class _Drafts:
    """Takes DeepSpeed's writes. It keeps a failure for later, since the other ranks are on their way to a barrier."""

    def __init__(self, left_out: set[str]) -> None:
        self.left_out = (
            left_out  # DeepSpeed would keep a frozen weight under the second of two tied names
        )
        self.paths: dict[Path, Path] = {}
        self.failure: OSError | None = None

    def write(self, state_dict: dict[str, Any], path: str) -> None:
        for name in self.left_out & (state_dict.get("module") or {}).keys():
            del state_dict["module"][name]
        draft = self.paths[Path(path)] = Path(path + DRAFT)
        try:
            write_pickle(state_dict, draft)
        except OSError as error:
            self.failure = OSError(str(error).replace(DRAFT, ""))

    def checksums(self) -> dict[str, str]:
        if self.failure:
            raise self.failure
        return {path.name: checksum(draft) for path, draft in self.paths.items()}


@contextmanager
def _diverted(engine: "DeepSpeedEngine", mesh: Mesh, left_out: set[str]) -> Iterator[_Drafts]:
    """The files take their names only if the body ends normally. DeepSpeed's optional writers are left alone."""
    drafts, writer = _Drafts(left_out), engine.checkpoint_engine
    if type(writer).__name__ == "TorchCheckpointEngine":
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


def _frozen_names(engine: "DeepSpeedEngine") -> set[str]:
    return {
        name
        for name, x in engine.module.named_parameters(remove_duplicate=False)
        if not x.requires_grad
    }


def _load_trained(frozen: set[str], src: dict[str, Any], dst: torch.nn.Module) -> None:
    """A strict load of a checkpoint without the `frozen` parameters. DeepSpeed passes `src` and `dst` by name."""
    missing, unexpected = dst.load_state_dict(src, strict=False)
    if differing := [*unexpected, *(name for name in missing if name not in frozen)]:
        raise ValueError(
            f"this is another model's checkpoint: only one of the two has {some(differing)}"
        )


def _leave_scripts(engine: "DeepSpeedEngine", mesh: Mesh, folder: Path) -> None:
    with drafting(folder) as draft:
        type(engine)._copy_recovery_script(engine, str(draft))
        for script in draft.iterdir() if mesh.tp_size > 1 else ():
            script.write_text("#!/usr/bin/env python\n" + _POINTER)


def _layout(engine: "DeepSpeedEngine", mesh: Mesh) -> str:
    return f"TP {mesh.tp_size} x DP {mesh.dp_cp.size} under ZeRO-{int(engine.zero_optimization_stage())}"
