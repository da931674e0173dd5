"""Reads and writes adapters as PEFT stores them."""

import json
import re
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_rl.models.hf.export_form import plain_name
from megatron_rl.models.hf.stacked_adapters import stack_of, stacked, unstacked
from megatron_rl.models.weight_rules import Shape
from megatron_rl.runtime.errors import InputError, excerpt
from megatron_rl.runtime.files import read_mapping

if TYPE_CHECKING:
    from megatron_rl.models.lora import Lora

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
UNSUPPORTED = (
    "use_rslora",
    "use_dora",
    "lora_bias",
    "fan_in_fan_out",
    "modules_to_save",
    "layer_replication",
    "alora_invocation_tokens",
)
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, change the frozen weights
_STACKED = re.compile(r"(.+\.experts)(\.base_layer)?\.lora_([AB])\.weight")

type Factors = dict[str, tuple[Tensor, Tensor]]  # A and B, by the name of their matrix


def read_rank_and_alpha(folder: Path) -> tuple[int, float]:
    settings = read_mapping(folder / CONFIG)
    if type(settings.get("r")) is not int or not isinstance(settings.get("lora_alpha"), int | float):
        raise InputError(f"{folder} has no {CONFIG} with r and lora_alpha; give a folder that PEFT has saved a LoRA in")
    if isinstance(alpha := settings["lora_alpha"], bool) or not 0 < alpha <= sys.float_info.max:
        raise InputError(
            f"{folder / CONFIG} has lora_alpha {excerpt(alpha)}, and an adapter needs a finite alpha above 0 to have "
            "an effect and a gradient; write there the alpha that it was trained with"
        )
    if settings["r"] < 1:
        raise InputError(f"{folder / CONFIG} has r {settings['r']}; write there the rank that it was trained with")
    patterns = _fused_patterns(settings["r"], settings["lora_alpha"])
    used = [key for key in UNSUPPORTED if settings.get(key)]
    used += [key for key, pattern in patterns.items() if settings.get(key) and settings[key] != pattern]
    if (start := settings.get("init_lora_weights", True)) not in PLAIN_STARTS:
        used.append(f"init_lora_weights to {excerpt(start)}")
    if used:
        raise InputError(f"{folder / CONFIG} sets {used[0]}, which is not implemented; merge that adapter with PEFT")
    return settings["r"], float(settings["lora_alpha"])


def adapted_matrices(folder: Path, rank: int, adaptable: dict[str, Shape]) -> dict[str, Shape]:
    """Makes sure that the file holds nothing else."""
    with _opened(folder) as file:
        keys = [key for key in file.keys() if not _STACKED.fullmatch(_plain_key(key))]  # noqa: SIM118
        stored = {_plain_key(key): tuple(file.get_slice(key).get_shape()) for key in keys}
    for name, pair in _stacked_factors(folder, only=None).items():
        stored |= dict(zip(_keys(name), (tuple(factor.shape) for factor in pair)))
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
    of_experts = _stacked_factors(folder, only=set(names))
    with _opened(folder) as file:
        spelt = {_plain_key(key): key for key in file.keys()}  # noqa: SIM118
        return {
            name: of_experts.get(name)
            or (file.get_tensor(spelt[_keys(name)[0]]), file.get_tensor(spelt[_keys(name)[1]]))
            for name in names
        }


def require_trainable(folder: Path, names: list[str]) -> None:
    """Each factor's gradient is a product with the other one, so a pair of zeros stays as it is for ever."""
    for name, (a, b) in read_factors(folder, names).items():
        module = name.removesuffix(".weight")
        if not (a.float().isfinite().all() and b.float().isfinite().all()):
            raise InputError(f"{folder / WEIGHTS}: a factor of {module} holds NaN or infinity; give a sound adapter")
        if not (a.float().any() or b.float().any()):
            raise InputError(
                f"{folder / WEIGHTS}: both factors of {module} are zero, so neither can ever get a gradient; "
                "give another adapter, or remove init to start a new one"
            )


def write_adapter(target: Path, lora: "Lora", factors: Factors, base_model: str) -> None:
    """`target` is replaced when the new folder is complete."""
    draft = target.with_name(f".{target.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    inner = "model.language_model." if lora.model.multimodal else "model."
    if lora.model.multimodal:  # for which PEFT does not stack the experts' adapters itself
        factors = stacked(factors)
    tensors = {
        PREFIX + key.replace("model.", inner, 1): factor.contiguous()
        for name, pair in factors.items()
        for key, factor in zip(_keys(name), pair)
    }
    save_file(tensors, draft / WEIGHTS, {"format": "pt"})
    (draft / WEIGHTS).chmod(draft.stat().st_mode & 0o666)  # safetensors ignores the umask
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base_model}
    (draft / CONFIG).write_text(json.dumps(settings | _adapter_settings(lora), indent=2) + "\n")
    shutil.rmtree(target, ignore_errors=True)
    draft.rename(target)


def _adapter_settings(lora: "Lora") -> dict[str, Any]:
    alpha = int(lora.alpha) if lora.alpha.is_integer() else lora.alpha
    settings = {"r": lora.rank, "lora_alpha": alpha, "target_modules": lora.targets}
    # transformers holds a layer's experts in two tensors. Unless those are named, PEFT leaves Qwen3.5's unadapted.
    fused = {".".join(stack).removeprefix("model.") for name in lora.shapes if (stack := stack_of(name))}
    settings |= {"target_parameters": sorted(fused)} if fused else {}
    return settings | (_fused_patterns(lora.rank, alpha) if any("gate_up" in name for name in fused) else {})


def _fused_patterns(rank: int, alpha: float) -> dict[str, Any]:
    """PEFT joins the adapters of an expert's gate_proj and up_proj into one of twice the rank."""
    return {"rank_pattern": {r".*\.gate_up_proj": 2 * rank}, "alpha_pattern": {r".*\.gate_up_proj": 2 * alpha}}


def _stacked_factors(folder: Path, only: set[str] | None) -> Factors:
    """Of the experts whose adapters are stored together. Without `only`, it gives all, as shapes with no values."""
    settings = read_mapping(folder / CONFIG)
    result = dict[str, tuple[Tensor, Tensor]]()
    targets = tuple(settings.get("target_parameters") or ())
    wanted = set(map(stack_of, only or ()))
    with _opened(folder) as file:
        for key in file.keys():  # noqa: SIM118
            if not (match := _STACKED.fullmatch(_plain_key(key))) or match[3] == "B":
                continue
            is_down = not match[2] and f"{match[1]}.down_proj".endswith(targets)
            stack = match[1], "down_proj" if is_down else "gate_up_proj"
            if only is not None and stack not in wanted:
                continue
            try:
                if not is_down and not settings.get("rank_pattern"):
                    raise ValueError("gate_proj and up_proj share their factors")
                pairs = unstacked(
                    *stack, (file.get_tensor(key), file.get_tensor(key.replace("lora_A", "lora_B"))), settings["r"]
                )
            except (ValueError, RuntimeError, SafetensorError) as error:
                raise InputError(
                    f"{folder / WEIGHTS}: {key} cannot be split by expert ({error}); merge that adapter with PEFT"
                ) from None
            for name, (a, b) in pairs.items():
                if only is None or name in only:
                    result[name] = (a.to("meta"), b.to("meta")) if only is None else (a.clone(), b.clone())
    return result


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
