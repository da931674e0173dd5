"""Writes a Hugging Face folder from a running model, or from a checkpoint on one CPU process without Megatron."""

import secrets
import warnings
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed import checkpoint

from megatron_rl.checkpoints import checkpoint_folder
from megatron_rl.models import mapping
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.buckets import in_buckets
from megatron_rl.models.families import read_architecture
from megatron_rl.models.folder_form import FolderForm
from megatron_rl.models.hf_folder import (
    EXPORT_BYTES,
    begin_folder,
    finish_folder,
    require_empty,
    write_files,
    write_folder,
)
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.world import World

if TYPE_CHECKING:
    from megatron_rl.policy.model import Model


def export_model(model: "Model", target: Path, bucket_bytes: float = EXPORT_BYTES, plain: bool = False) -> None:
    """Every rank calls this, and several write. A `plain` folder, for a weight sync, holds only what is trained."""
    world, planner, form = model.world, model.weights.planner, model.folder_form
    draft = world.broadcast(begin_folder(target.absolute(), model.folder, model.dtype) if world.is_leader else None)
    plan = planner.for_export(bucket_bytes) if _all_ranks_see(draft, world) else planner.to_rank_0(bucket_bytes)
    # A rank that writes nothing goes through the rounds too, since that is what sends its pieces.
    own: Iterator[dict[str, Tensor]] = (
        bucket.tensors() for buckets in model.rounds(plan) for bucket in buckets if bucket.owner == world.rank
    )
    if not plain:
        own = form.exported(own, model.dtype, bucket_bytes) if world.is_leader else form.converted(own)
    files = world.all_gather(write_files(draft, own, world.rank))
    if world.is_leader:
        finish_folder(target, [file for own_files in files for file in own_files])
    world.barrier()


def _all_ranks_see(folder: Path, world: World) -> bool:
    """`Policy.save` may be given a folder on rank 0's own disk."""
    marker = folder / world.broadcast(f"seen-by-all-{secrets.token_hex(4)}")
    if world.is_leader:
        marker.touch()
    world.barrier()
    is_hidden = world.any(not marker.exists())
    if world.is_leader:
        marker.unlink()
    return not is_hidden


def checkpoint_in(source: Path) -> Path | None:
    """`source` may be a checkpoint, or a run folder for its newest."""
    found = checkpoint_folder.complete_checkpoints(source / "checkpoints")
    found = found or checkpoint_folder.complete_checkpoints(source)
    return found[-1] if found else source if (source / checkpoint_folder.MANIFEST).exists() else None


def export_checkpoint(source: Path, target: Path, bucket_bytes: float = EXPORT_BYTES) -> Path:
    """Returns the checkpoint that was used."""
    if not (folder := checkpoint_in(source)):
        raise InputError(f"{source} holds no complete checkpoint; give a run folder or one of its checkpoints/step-*")
    require_empty(target)
    manifest = checkpoint_folder.read_manifest(folder)
    checkpoint_folder.verify(folder, manifest)
    form = FolderForm.load(folder / "model", read_architecture(folder / "model"))
    files = form.exported(in_buckets(_read_tensors(folder, form.model), bucket_bytes), manifest.dtype, bucket_bytes)
    write_folder(target.resolve(), folder / "model", manifest.dtype, files)
    return folder


def _read_tensors(folder: Path, model: Architecture) -> Iterator[tuple[str, Tensor]]:
    reader = checkpoint.FileSystemReader(folder)
    stored, copies = reader.read_metadata(), mapping.outgoing_copies(model)
    reader.read_metadata = lambda *args, **kwargs: stored  # type: ignore[method-assign]  # large, so read once
    for key, same_key in groupby(mapping.weights(model), lambda weight: weight.checkpoint_key):
        entry = stored.state_dict_metadata[key]
        assert isinstance(entry, checkpoint.TensorStorageMetadata)
        state = {key: torch.empty(entry.size, dtype=entry.properties.dtype)}
        with warnings.catch_warnings(action="ignore"):
            checkpoint.load(state, storage_reader=reader, no_dist=True)
        for weight in same_key:
            whole = state[key] if weight.expert is None else state[key][weight.expert]
            tensors = {name: whole.new_empty(shape) for name, shape in weight.tensors.items()}
            for name, dim, start, length, offset in weight.pieces(tuple(whole.shape), shard_index=0):
                tensors[name].narrow(dim, start, length).copy_(whole.narrow(dim, offset, length))
            yield from tensors.items()
            yield from ((copy, tensors[name].clone()) for name, copy in copies.items() if name in tensors)
