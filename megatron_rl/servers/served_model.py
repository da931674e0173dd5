"""What a server must load, and how, to hold the same model as the trainer."""

from pathlib import Path
from typing import NamedTuple

from megatron_rl.models.families import family_of, read_config
from megatron_rl.models.overrides import folder_with_config, overridden

# SGLang's other ways of caching a delta net's state need kernels that it has only for GPUs.
_DELTA_NET_ON_CPU = ("--mamba-radix-cache-strategy=no_buffer", "--disable-overlap-schedule")


class ServedModel(NamedTuple):
    folder: Path
    flags: tuple[str, ...] = ()


def served_model(folder: Path, run_folder: Path, on_gpu: bool) -> ServedModel:
    """Where SGLang needs another config.json, it gets a folder in `run_folder` with links to the other files."""
    given = read_config(folder)
    family, flags = family_of(given), []
    config = overridden(given, family.entries_for_sglang())
    if config.pop("quantization_config", None):
        # A sync would copy the trainer's weights into FP8 tensors without their scales. So the server holds the
        # trainer's dtype, and reads nothing: no request reaches it before its first sync.
        flags.append("--load-format=dummy")
    if family.architecture().delta_net and not on_gpu:
        flags += _DELTA_NET_ON_CPU
    return ServedModel(folder if config == given else folder_with_config(folder, config, run_folder), tuple(flags))
