"""Reads and writes adapters as PEFT stores them."""

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_rl.models.folder_form import plain_name
from megatron_rl.models.weight_rules import Shape
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.files import read_mapping

if TYPE_CHECKING:
    from megatron_rl.models.lora import Lora

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
UNSUPPORTED = (
    "use_rslora",
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "fan_in_fan_out",
    "modules_to_save",
)

type Factors = dict[str, tuple[Tensor, Tensor]]  # A and B, by the name of their matrix


def read_rank_and_alpha(folder: Path) -> tuple[int, float]:
    settings = read_mapping(folder / CONFIG)
    if type(settings.get("r")) is not int or not isinstance(settings.get("lora_alpha"), int | float):
        raise InputError(f"{folder} has no {CONFIG} with r and lora_alpha; give a folder that PEFT has saved a LoRA in")
    if used := [key for key in UNSUPPORTED if settings.get(key)]:
        raise InputError(f"{folder / CONFIG} sets {used[0]}, which is not implemented; merge that adapter with PEFT")
    return settings["r"], float(settings["lora_alpha"])


def adapted_matrices(folder: Path, rank: int, adaptable: dict[str, Shape]) -> dict[str, Shape]:
    """Reads only the file's header, and makes sure that it holds nothing else."""
    with _opened(folder) as file:
        stored = {_plain_key(key): tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    adapted = {name: shape for name, shape in adaptable.items() if stored.keys() & set(_keys(name))}
    expected: dict[str, Shape] = {}
    for name, (rows, columns) in adapted.items():
        expected |= dict(zip(_keys(name), [(rank, columns), (rows, rank)]))
    for key in sorted(stored.keys() | expected.keys()):
        if stored.get(key) != expected.get(key):
            found = f"has shape {stored[key]}" if key in stored else "is missing"
            wanted = f"needs {expected[key]}" if key in expected else "has no such matrix that can be adapted"
            raise InputError(
                f"{folder / WEIGHTS}: {key} {found}, and the model {wanted}; give an adapter of this model"
            )
    if not adapted:
        raise InputError(f"{folder / WEIGHTS} holds no tensors")
    return adapted


def read_factors(folder: Path, names: list[str]) -> Factors:
    with _opened(folder) as file:
        spelt = {_plain_key(key): key for key in file.keys()}  # noqa: SIM118
        return {
            name: (file.get_tensor(spelt[_keys(name)[0]]), file.get_tensor(spelt[_keys(name)[1]])) for name in names
        }


def write_adapter(target: Path, lora: "Lora", factors: Factors, base_model: str) -> None:
    """`target` is replaced when the new folder is complete."""
    draft = target.with_name(f".{target.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    inner = "model.language_model." if lora.model.multimodal else "model."
    tensors = {
        PREFIX + key.replace("model.", inner, 1): factor.contiguous()
        for name, pair in factors.items()
        for key, factor in zip(_keys(name), pair)
    }
    save_file(tensors, draft / WEIGHTS, {"format": "pt"})
    (draft / WEIGHTS).chmod(draft.stat().st_mode & 0o666)  # safetensors ignores the umask
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base_model}
    sizes = {"r": lora.rank, "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha}
    (draft / CONFIG).write_text(json.dumps(settings | sizes | {"target_modules": lora.targets}, indent=2) + "\n")
    shutil.rmtree(target, ignore_errors=True)
    draft.rename(target)


def _keys(matrix: str) -> tuple[str, str]:
    module = matrix.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def _plain_key(key: str) -> str:
    return plain_name(key.removeprefix(PREFIX))


def _opened(folder: Path) -> Any:
    try:
        return safe_open(folder / WEIGHTS, "pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {folder / WEIGHTS} ({error}); save the adapter as safetensors") from None
