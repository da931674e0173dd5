"""What a server must load, and how, to hold the same model as the trainer."""

from pathlib import Path
from typing import Any, NamedTuple

from megatron_rl.config.schema import Config, LoraConfig
from megatron_rl.models.families import family_of, read_architecture, read_config
from megatron_rl.models.lora import SERVED_MODULES, lora_for
from megatron_rl.models.overrides import folder_with_config, overridden
from megatron_rl.runtime.errors import InputError

_NO_WEIGHTS = "--load-format=dummy"
_DELTA_NET_ON_CPU = (
    "--mamba-radix-cache-strategy=no_buffer",  # the other ways of caching states need kernels that only GPUs have
    "--disable-overlap-schedule",  # which that way requires
    "--max-mamba-cache-size=96",  # or the states would take half of the machine's free memory
)


class ServedModel(NamedTuple):
    folder: Path
    flags: tuple[str, ...] = ()

    def serves_adapters(self, settings: LoraConfig | None, on_gpu: bool, tensor: int) -> bool:
        if not settings or settings.sync == "merged" or _NO_WEIGHTS in self.flags:
            return False
        lora = lora_for(settings, read_architecture(self.folder))
        # The CPU engine pads a shard of the MLP to a multiple of 32, and then dies on an adapter of the true size.
        widths = {shape[1] for name, shape in lora.shapes.items() if "down_proj" in name}
        widths |= {shape[0] for name, shape in lora.shapes.items() if "up_proj" in name}
        return lora.why_not_served is None and (on_gpu or not any(width % (32 * tensor) for width in widths))


def adapter_flags(rank: int, config: Config, on_gpu: bool) -> list[str]:
    """Generations in flight keep older adapters, and the frozen model takes a place too."""
    flags = ["--enable-lora", f"--max-lora-rank={rank}", f"--max-loras-per-batch={config.rollout.max_staleness + 2}"]
    return [*([] if on_gpu else ["--lora-backend=torch_native"]), "--lora-target-modules", *SERVED_MODULES, *flags]


def served_model(folder: Path, run_folder: Path, on_gpu: bool) -> ServedModel:
    """Where SGLang needs another config.json, it gets a folder in `run_folder` with links to the other files."""
    given = read_config(folder)
    config, flags = _for_sglang(given, on_gpu)
    # A sync would copy the trainer's weights into FP8 tensors without their scales. So the server holds the trainer's
    # dtype, and sees no weight files, whose headers alone can turn FP8 on. No request reaches it before its first sync.
    if in_fp8 := bool(config.pop("quantization_config", None)):
        flags.append(_NO_WEIGHTS)
    if config != given:
        folder = folder_with_config(folder, config, run_folder, with_weights=not in_fp8)
    return ServedModel(folder, tuple(flags))


def served_teacher(folder: Path, run_folder: Path, on_gpu: bool) -> ServedModel:
    """No sync ever reaches a teacher, so it keeps its own weights, quantised or not."""
    try:
        given = read_config(folder)
        config, flags = _for_sglang({key: given[key] for key in given if key != "quantization_config"}, on_gpu)
    except InputError:  # a model that only SGLang knows
        return ServedModel(folder)
    config = given | config
    return ServedModel(folder if config == given else folder_with_config(folder, config, run_folder), tuple(flags))


def _for_sglang(config: dict[str, Any], on_gpu: bool) -> tuple[dict[str, Any], list[str]]:
    """The config.json and the flags that the model's family needs."""
    family = family_of(config)
    flags = list(_DELTA_NET_ON_CPU) if family.architecture().delta_net and not on_gpu else []
    return overridden(config, family.entries_for_sglang()), flags
