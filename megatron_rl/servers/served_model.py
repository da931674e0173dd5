"""What a server must load, and how, to hold the same model as the trainer."""

from pathlib import Path
from typing import NamedTuple

from megatron_rl.models.families import family_of, read_config
from megatron_rl.models.overrides import folder_with_config, overridden

_DELTA_NET_ON_CPU = (
    "--mamba-radix-cache-strategy=no_buffer",  # the other ways of caching states need kernels that only GPUs have
    "--disable-overlap-schedule",  # which that way requires
    "--max-mamba-cache-size=96",  # or the states would take half of the machine's free memory
)


class ServedModel(NamedTuple):
    folder: Path
    flags: tuple[str, ...] = ()


def served_model(folder: Path, run_folder: Path, on_gpu: bool) -> ServedModel:
    """Where SGLang needs another config.json, it gets a folder in `run_folder` with links to the other files."""
    given = read_config(folder)
    family, flags = family_of(given), []
    config = overridden(given, family.entries_for_sglang())
    # A sync would copy the trainer's weights into FP8 tensors without their scales. So the server holds the trainer's
    # dtype, and sees no weight files, whose headers alone can turn FP8 on. No request reaches it before its first sync.
    if in_fp8 := bool(config.pop("quantization_config", None)):
        flags.append("--load-format=dummy")
    if family.architecture().delta_net and not on_gpu:
        flags += _DELTA_NET_ON_CPU
    if config != given:
        folder = folder_with_config(folder, config, run_folder, with_weights=not in_fp8)
    return ServedModel(folder, tuple(flags))
