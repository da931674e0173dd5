"""Writes Hugging Face model folders, a bucket at a time."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from megatron_rl.runtime import watchdog
from megatron_rl.runtime.errors import InputError

INDEX = "model.safetensors.index.json"
MODEL_CODE = ("configuration_*.py", "modeling_*.py", "tokenization_*.py")  # which config.json may name; never run here
COMPANIONS = (
    *("tokenizer*", "tiktoken.model", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template.*"),
    *("generation_config.json", "*processor_config.json", *MODEL_CODE),
)
EXPORT_BYTES = 512 * 2**20


def copy_companions(source: Path, target: Path, dtype: str) -> None:
    """The config and the tokenizer."""
    target.mkdir(parents=True, exist_ok=True)
    for file in {file for pattern in COMPANIONS for file in source.glob(pattern) if file.is_file()}:
        shutil.copyfile(file, target / file.name)
    config = json.loads((source / "config.json").read_bytes())
    config.pop("quantization_config", None)  # FP8 weights were dequantised as they were read
    for section in filter(None, [config, config.get("text_config")]):
        section |= {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in section else {})
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_folder(target: Path, source: Path, dtype: str, buckets: Iterable[dict[str, Tensor]]) -> None:
    """Writes a file for each bucket. `target` is replaced only once the new folder is complete."""
    partial, previous = (target.with_name(f".{target.name}.{suffix}") for suffix in ("partial", "previous"))
    for leftover in (partial, previous):
        shutil.rmtree(leftover, ignore_errors=True)
    copy_companions(source, partial, dtype)
    write_weights(partial, buckets)
    if target.exists():
        target.rename(previous)
    partial.rename(target)
    shutil.rmtree(previous, ignore_errors=True)


def write_weights(folder: Path, buckets: Iterable[dict[str, Tensor]]) -> None:
    files = list(_write_shards(folder, buckets))
    weight_map: dict[str, str] = {}
    for number, (file, names, _) in enumerate(files, 1):
        final = "model.safetensors" if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        file.rename(folder / final)
        weight_map |= dict.fromkeys(names, final)
    if len(files) > 1:
        index = {"metadata": {"total_size": sum(size for _, _, size in files)}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def require_empty(target: Path) -> None:
    if file := next((parent for parent in target.parents if parent.is_file()), None):
        raise InputError(f"{target} cannot be made, since {file} is a file; choose another folder")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder; choose a new one")


def _write_shards(folder: Path, buckets: Iterable[dict[str, Tensor]]) -> Iterator[tuple[Path, list[str], int]]:
    for number, tensors in enumerate(buckets):
        file = folder / f"shard-{number}"
        save_file({name: tensor.cpu() for name, tensor in tensors.items()}, file, {"format": "pt"})
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        watchdog.progress()
        yield file, list(tensors), sum(tensor.nbytes for tensor in tensors.values())
