"""Checkpoint folders: their names, their manifest, and telling complete ones from half-written and damaged ones.

A folder is named `step-N` only while it is whole. It is written, and later removed, as `step-N.partial`.
"""

import dataclasses
import json
import os
import re
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from megatron_rl.data.batch import RetiredPrompts, UsedPrompts
from megatron_rl.runtime import watchdog
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.files import draft_of, unused_path

FORMAT_VERSION = 3
PLAIN_FORMAT_VERSION = 2  # without adapters or a critic, so that the releases before them can still read it
ADAPTER = "adapter"  # the PEFT folder in a checkpoint that holds only adapters
MANIFEST = "checkpoint.json"
ORIGIN = "origin.json"
BEST = "best"  # a link to the checkpoint that checkpoint.keep_best has chosen
COUNTS = ("step", "optimizer_updates", "prompts_taken", "prompts_ahead", "prompts_passed_over")
_NAME = re.compile(r"step-\d+")


@dataclass
class Manifest:
    step: int
    optimizer_updates: int
    prompts_taken: int  # with the seed, this decides the prompts and samples that come next
    seed: int
    model: str  # the fingerprint of the weights that the run started from
    dtype: str
    files: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # name -> size and CRC-32
    format_version: int = PLAIN_FORMAT_VERSION
    prompts_ahead: list[int] = dataclasses.field(default_factory=list)  # later positions that are already used up
    prompts_passed_over: list[int] = dataclasses.field(default_factory=list)  # by each weighted source, if by any
    critic_updates: int | None = None  # None if it holds no critic
    prompts_retired: RetiredPrompts | None = None

    @property
    def used_prompts(self) -> UsedPrompts:
        passed_over = tuple(self.prompts_passed_over)
        return UsedPrompts(self.prompts_taken, tuple(self.prompts_ahead), passed_over, self.prompts_retired)


def folder_for(root: Path, step: int) -> Path:
    return root / f"step-{step:06}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def partial_folder(root: Path, step: int) -> Path:
    return folder_for(root, step).with_suffix(".partial")


def complete_checkpoints(root: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in root.glob("step-*") if _NAME.fullmatch(path.name) and (path / MANIFEST).exists()]
    return sorted(found, key=step_of)


def newest_checkpoint(root: Path) -> Path | None:
    return max(complete_checkpoints(root), key=step_of, default=None)


def half_written(root: Path) -> list[Path]:
    return sorted(set(root.glob("step-*")) - set(complete_checkpoints(root)))


def read_manifest(folder: Path) -> Manifest:
    try:
        text = (folder / MANIFEST).read_bytes()
        if (version := json.loads(text)["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{folder} has format version {version}, from a later megatron-rl; upgrade to read it")
        manifest = TypeAdapter(Manifest).validate_json(text, strict=True)
    except InputError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(folder, f"in {MANIFEST}, {first['loc'][0]}: {first['msg'].lower()}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(folder, f"{MANIFEST} cannot be read ({error})") from None
    if ".metadata" not in manifest.files or min(manifest.step, manifest.optimizer_updates, manifest.prompts_taken) < 0:
        raise damaged(folder, f"{MANIFEST} lacks its list of files, or holds a negative count")
    if _NAME.fullmatch(folder.name) and step_of(folder) != manifest.step:
        raise damaged(folder, f"{MANIFEST} says step {manifest.step}, unlike the folder's name")
    return manifest


def read_origin(folder: Path, manifest: Manifest) -> dict[str, Any]:
    """What the run was trained on, from a checkpoint that is verified. The first release did not record it."""
    origin = json.loads((folder / ORIGIN).read_bytes()) if ORIGIN in manifest.files else {}
    for name in COUNTS:
        count = getattr(manifest, name)
        if origin.get(name, count) != count:
            raise damaged(folder, f"{MANIFEST} has {name} {count}, but it was saved as {origin[name]}")
    if origin.get("retired_checksum", _retired_checksum(manifest)) != _retired_checksum(manifest):
        raise damaged(folder, f"{MANIFEST} has other prompts_retired than it was saved with")
    return origin


def write_origin(folder: Path, manifest: Manifest, origin: dict[str, Any]) -> None:
    """The manifest's counts are repeated here, where a checksum covers them."""
    counts = {name: getattr(manifest, name) for name in COUNTS}
    if manifest.prompts_retired:
        counts["retired_checksum"] = _retired_checksum(manifest)
    (folder / ORIGIN).write_text(json.dumps(origin | counts, indent=1) + "\n")


def _retired_checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(dataclasses.asdict(manifest)["prompts_retired"]).encode())


def damaged(folder: Path, why: str) -> InputError:
    return InputError(
        f"the checkpoint {folder} is damaged: {why}. Nothing was changed; "
        "restore it, or move it away to resume from the one before"
    )


def checksum(file: Path) -> list[int]:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(2**24):
            crc = zlib.crc32(block, crc)
    return [file.stat().st_size, crc]


def verify(folder: Path, manifest: Manifest, rank: int = 0, ranks: int = 1) -> None:
    """Each rank checks its share of the files."""
    for name in sorted(manifest.files)[rank::ranks]:
        if not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")
        if checksum(folder / name) != manifest.files[name]:
            raise damaged(folder, f"{name} does not match its checksum")
        watchdog.progress()


def best_checkpoint(root: Path) -> Path | None:
    return next((folder for folder in complete_checkpoints(root) if folder.resolve() == (root / BEST).resolve()), None)


def publish(root: Path, manifest: Manifest, keep: int, is_best: bool = False) -> None:
    """Makes a written checkpoint visible in one rename, then drops the oldest, though never the best."""
    partial = partial_folder(root, manifest.step)
    final = folder_for(root, manifest.step)
    for file in partial.rglob("*"):
        name = str(file.relative_to(partial))
        if file.is_file() and name not in manifest.files:
            manifest.files[name] = checksum(file)
            _flush(file)
    (partial / MANIFEST).write_text(json.dumps(dataclasses.asdict(manifest), indent=1) + "\n")
    _flush(partial / MANIFEST)
    if final.exists():  # without a manifest, or the run would have resumed from it
        final.rename(final.with_suffix(f".incomplete-{os.getpid()}"))
    partial.rename(final)
    if is_best:
        link_best(root, manifest.step)
    _flush(root)
    drop_oldest(root, keep)


def link_best(root: Path, step: int) -> None:
    link = draft_of(root / BEST)
    link.unlink(missing_ok=True)
    link.symlink_to(folder_for(root, step).name)
    if (root / BEST).is_dir() and not (root / BEST).is_symlink():  # a copy of the run has followed the link
        (root / BEST).rename(unused_path(root / f"{BEST}-before-step-{step}"))
    link.rename(root / BEST)


def drop_oldest(root: Path, keep: int) -> None:
    """A checkpoint stays for as long as `best` or an earlier best's link names it."""
    linked = {link.resolve() for link in root.glob(f"{BEST}*")}
    for old in complete_checkpoints(root)[:-keep]:
        if old.resolve() not in linked:
            old.rename(old.with_suffix(".partial"))
    drop_partial(root)


def drop_partial(root: Path) -> None:
    for leftover in root.glob("step-*.partial"):
        shutil.rmtree(leftover)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
