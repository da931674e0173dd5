"""Reads finished runs: folders, metrics files and TensorBoard events."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_rl.runtime.errors import InputError, excerpt
from megatron_rl.runtime.files import is_locked, parse_object, read_mapping

CONFIG_FILE = "config.resolved.yaml"
VERSIONS_FILE = "versions.json"

type Curve = dict[int, float]


@dataclass
class Run:
    path: Path
    curves: dict[str, Curve]
    config: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, Any] = field(default_factory=dict)
    torn: bool = False  # its last line was cut short, so the job died while writing
    status: str | None = None  # as in run.json, or `died` where that says `running` and no job is


def read_run(path: Path, renames: dict[str, str] | None = None) -> Run:
    """`renames` maps another trainer's metric names to ours."""
    file = path / "metrics.jsonl" if path.is_dir() else path
    if not path.exists():
        raise InputError(f"{path} does not exist")
    torn = False
    if file.is_file() and "tfevents" not in file.name:
        curves, torn = _metrics_file(file, renames or {})
    elif "tfevents" in path.name or any(path.glob("**/*tfevents*")):
        curves = _tensorboard(path)
    elif (path / "run.json").is_file():  # it has ended before it logged anything
        curves = {}
    else:
        raise InputError(f"{path} holds neither metrics.jsonl nor TensorBoard events")
    curves |= {ours: curves.pop(theirs) for theirs, ours in (renames or {}).items() if theirs in curves}
    return Run(path, curves, read_mapping(path / CONFIG_FILE), read_mapping(path / VERSIONS_FILE), torn, _status(path))


def _status(folder: Path) -> str | None:
    status = _recorded_status(folder)
    if status == "running" and not is_locked(folder / "lock"):
        status = _recorded_status(folder)  # it may have ended in this moment
        return "died" if status == "running" else status
    return status


def _recorded_status(folder: Path) -> str | None:
    try:
        status = read_mapping(folder / "run.json").get("status")
    except InputError:  # the curves are still worth reading
        return None
    return status if isinstance(status, str) else None


def flatten(values: dict[str, Any], prefix: str = "", with_mappings: bool = False) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if with_mappings or not isinstance(value, dict):
            flat[f"{prefix}{key}"] = value
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.", with_mappings)
    return flat


def differences(first: dict[str, Any], second: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    one = flatten(first)
    other = flatten(second)
    return {key: (one.get(key), other.get(key)) for key in one | other if one.get(key) != other.get(key)}


def _metrics_file(file: Path, renames: dict[str, str]) -> tuple[dict[str, Curve], bool]:
    step_keys = [*(theirs for theirs, ours in renames.items() if ours == "step"), "step", "_step", "global_step"]
    curves: dict[str, Curve] = defaultdict(dict)
    with file.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            if not line.decode("utf-8-sig", "replace").strip():
                continue
            where = f"{file}:{number}"
            try:
                row = parse_object(line, where)
            except InputError:
                if number > 1 and not line.endswith(b"\n"):
                    return dict(curves), True
                raise
            if isinstance(row.get("data"), dict):  # verl's file logger
                row = row.pop("data") | row
            step = next((row.pop(key) for key in step_keys if key in row), None)
            if not isinstance(step, int | float) or not math.isfinite(step) or step != int(step):
                raise InputError(f"{where}: step must be a whole number, not {excerpt(step)}; --map NAME=step names it")
            for name, value in row.items():
                if (number_value := _as_number(value)) is None:
                    continue
                if int(step) in curves[name] and renames.get(name, name).startswith(("train/", "reward/")):
                    raise InputError(f"{where}: step {step} logs {name} a second time; keep the lines of one run")
                curves[name][int(step)] = number_value
    return dict(curves), False


def _as_number(value: Any) -> float | None:
    try:
        return math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _tensorboard(path: Path) -> dict[str, Curve]:
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    files = [path] if path.is_file() else sorted(path.glob("**/*tfevents*"))
    if len({file.parent for file in files}) > 1:
        raise InputError(f"{path} holds events in several folders; name the one to use, such as {files[0].parent}")
    curves: dict[str, Curve] = defaultdict(dict)
    for event in (event for file in files for event in EventFileLoader(str(file)).Load()):
        for value in event.summary.value:
            array = make_ndarray(value.tensor) if value.HasField("tensor") else None
            if array is not None and array.size == 1 and array.dtype.kind in "fiu":
                curves[value.tag][event.step] = float(array.item())  # after a resume the later event stands
    return dict(curves)
