"""Writes Hugging Face model folders, a bucket at a time."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save_file
from torch import Tensor

from megatron_rl.runtime import watchdog
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.files import begin_folder, replace_folder

INDEX = "model.safetensors.index.json"
MODEL_CODE = ("configuration_*.py", "modeling_*.py", "tokenization_*.py")  # which config.json may name; never run here
COMPANIONS = (
    *("tokenizer*", "tiktoken.model", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template.*"),
    *("tekken.json", "generation_config.json", "*processor_config.json", *MODEL_CODE),
)
EXPORT_BYTES = 512 * 2**20


def copy_companions(source: Path, target: Path, dtype: str, quantization: dict[str, Any] | None = None) -> None:
    """The config and the tokenizer."""
    target.mkdir(parents=True, exist_ok=True)
    for file in {file for pattern in COMPANIONS for file in source.glob(pattern) if file.is_file()}:
        shutil.copyfile(file, target / file.name)
    config = json.loads((source / "config.json").read_bytes())
    config.pop("quantization_config", None)  # FP8 weights were dequantised as they were read
    if quantization:
        config["quantization_config"] = quantization
    for section in filter(None, [config, config.get("text_config")]):
        section |= {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in section else {})
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")


class WrittenFile(NamedTuple):
    name: str
    tensors: list[str]
    nbytes: int


def write_folder(
    target: Path,
    source: Path,
    dtype: str,
    buckets: Iterable[dict[str, Tensor]],
    quantization: dict[str, Any] | None = None,
) -> None:
    draft = begin_folder(target)
    copy_companions(source, draft, dtype, quantization)
    name_and_index(draft, write_files(draft, buckets))
    replace_folder(target)


def write_files(folder: Path, buckets: Iterable[dict[str, Tensor]], writer: int = 0) -> list[WrittenFile]:
    """One for each bucket, under names that no other writer uses."""
    written = []
    for number, tensors in enumerate(buckets):
        file = folder / f"shard-{writer}-{number}"
        write_tensors(file, {name: tensor.cpu() for name, tensor in tensors.items()})
        watchdog.progress()
        written.append(WrittenFile(file.name, list(tensors), sum(tensor.nbytes for tensor in tensors.values())))
    return written


def write_tensors(file: Path, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, file, {"format": "pt"})
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def require_empty(target: Path) -> None:
    if file := next((parent for parent in target.parents if parent.is_file()), None):
        raise InputError(f"{target} cannot be made, since {file} is a file; choose another folder")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder; choose a new one")


def name_and_index(folder: Path, files: list[WrittenFile]) -> None:
    weight_map: dict[str, str] = {}
    for number, (file, names, _) in enumerate(files, 1):
        final = "model.safetensors" if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        (folder / file).rename(folder / final)
        weight_map |= dict.fromkeys(names, final)
    if len(files) > 1:
        index = {"metadata": {"total_size": sum(size for _, _, size in files)}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
