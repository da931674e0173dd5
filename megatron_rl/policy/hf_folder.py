"""Reads and writes Hugging Face model folders, a slice or a bucket at a time."""

import dataclasses
import hashlib
import json
import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_rl.config.architecture import Architecture
from megatron_rl.errors import InputError
from megatron_rl.policy.mapping import Piece, tensor_shapes

INDEX = "model.safetensors.index.json"
COMPANIONS = ("tokenizer*", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template.*", "generation_config.json")
READ_ELEMENTS = 2**22
EXPORT_BYTES = 512 * 2**20


class WeightFiles:
    """The safetensors files of a folder, checked against the architecture before anything is read."""

    def __init__(self, folder: Path, model: Architecture) -> None:
        self.model, self.shapes = model, tensor_shapes(model)
        self.files: dict[str, Path] = {}
        for file in _weight_files(folder):
            try:
                with safe_open(file, "pt") as opened:
                    found = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
                    self._register(file, {name: (tuple(s.get_shape()), s.get_dtype()) for name, s in found.items()})
            except (OSError, SafetensorError) as error:
                raise InputError(f"{file} is missing or damaged ({error}); download or copy it again") from None
        if missing := [name for name in self.shapes if name not in self.files]:
            raise InputError(f"{folder} lacks {len(missing)} tensors that config.json implies, such as {missing[0]}")

    def _register(self, file: Path, found: dict[str, tuple[tuple[int, ...], str]]) -> None:
        for name, (shape, dtype) in found.items():
            if name not in self.shapes:
                if name == "lm_head.weight" or name.endswith("rotary_emb.inv_freq"):
                    continue  # a tied head or a derived buffer, which some writers store
                raise InputError(f"{file} holds {name}, which is no part of a {self.model.family} model as configured")
            if shape != self.shapes[name]:
                raise InputError(f"{file}: {name} has shape {shape}, but config.json implies {self.shapes[name]}")
            if dtype not in ("F64", "F32", "F16", "BF16"):
                raise InputError(f"{file}: {name} is {dtype}; quantised weights are not implemented")
            self.files[name] = file

    def read_into(self, target: Tensor, piece: Piece) -> None:
        rows = max(READ_ELEMENTS // math.prod(self.shapes[piece.tensor][1:]), 1)
        first_row, columns = (0, slice(piece.start, piece.start + piece.length)) if piece.dim else (piece.start, None)
        for index, block in enumerate(target.split(rows)):
            start = first_row + index * rows
            # Opened anew each time, so that the mapped pages do not pile up in this process.
            with safe_open(self.files[piece.tensor], "pt") as opened:
                values = opened.get_slice(piece.tensor)[start : start + len(block)]
                block.copy_(values[:, columns] if columns else values)

    def fingerprint(self) -> str:
        """Tells models apart by shape and by a few rows of weights, wherever and however the files are stored."""
        digest = hashlib.sha256(json.dumps(dataclasses.astuple(self.model)).encode())
        names = sorted(self.shapes)
        for name in names[:: max(len(names) // 64, 1)]:
            sample = torch.empty(min(self.shapes[name][0], 4), *self.shapes[name][1:])
            self.read_into(sample, Piece(name, 0, 0, len(sample), 0))
            digest.update(sample.numpy().tobytes())
        return digest.hexdigest()[:16]


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    try:
        return sorted({folder / name for name in json.loads((folder / INDEX).read_bytes())["weight_map"].values()})
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder} has no model.safetensors and no readable {INDEX}; save the model with save_pretrained"
        ) from None


def copy_companions(source: Path, target: Path, dtype: str) -> None:
    """The config and the tokenizer."""
    target.mkdir(parents=True, exist_ok=True)
    for file in {file for pattern in COMPANIONS for file in source.glob(pattern) if file.is_file()}:
        shutil.copyfile(file, target / file.name)
    config = json.loads((source / "config.json").read_bytes())
    config |= {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in config else {})
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_folder(target: Path, source: Path, dtype: str, buckets: Iterable[dict[str, Tensor]]) -> None:
    """Writes a file for each bucket. `target` is replaced only once the new folder is complete."""
    partial, previous = (target.with_name(f".{target.name}.{suffix}") for suffix in ("partial", "previous"))
    for leftover in (partial, previous):
        shutil.rmtree(leftover, ignore_errors=True)
    copy_companions(source, partial, dtype)
    files = list(_write_shards(partial, buckets))
    weight_map: dict[str, str] = {}
    for number, (file, names, _) in enumerate(files, 1):
        final = "model.safetensors" if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        file.rename(partial / final)
        weight_map |= dict.fromkeys(names, final)
    if len(files) > 1:
        index = {"metadata": {"total_size": sum(size for _, _, size in files)}, "weight_map": weight_map}
        (partial / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    if target.exists():
        target.rename(previous)
    partial.rename(target)
    shutil.rmtree(previous, ignore_errors=True)


def require_empty(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder; choose a new one")


def _write_shards(folder: Path, buckets: Iterable[dict[str, Tensor]]) -> Iterator[tuple[Path, list[str], int]]:
    for number, tensors in enumerate(buckets):
        file = folder / f"shard-{number}"
        save_file({name: tensor.cpu() for name, tensor in tensors.items()}, file, {"format": "pt"})
        file.chmod((folder / "config.json").stat().st_mode)  # safetensors ignores the umask
        yield file, list(tensors), sum(tensor.nbytes for tensor in tensors.values())
