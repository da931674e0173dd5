"""What clients have saved, below run.dir/tinker. Only a client's request deletes or replaces any of it.

tinker://MODEL/weights/NAME is the folder MODEL/weights/NAME, and sampler_weights likewise.
"""

import json
import re
import secrets
import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError
from tinker import types

from megatron_rl.runtime import log
from megatron_rl.runtime.errors import InputError, excerpt
from megatron_rl.runtime.files import draft_of, replace_folder

FACTS = "tinker.json"
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.,:=+@-]{0,199}"
_PATH = re.compile(rf"tinker://({_NAME})/(weights|sampler_weights)/({_NAME})")

type Kind = Literal["weights", "sampler_weights"]


class NotFound(InputError):
    pass


class Facts(BaseModel):
    """Of one saved folder, which has them in tinker.json."""

    format_version: Literal[1] = 1
    base_model: str
    fingerprint: str  # of the base's weights
    dtype: str
    rank: int | None  # None if all weights were trained
    parts: dict[str, bool]
    model_metadata: dict[str, Any] | None
    metadata: dict[str, str] | None = None
    time: datetime | None = None
    updates: int = 0  # of a state's optimizer
    snapshot: str = ""  # the name of a sampler's weights, and their probe
    probe: list[float] = []


class Address(NamedTuple):
    model: str
    kind: str
    name: str

    @classmethod
    def of(cls, path: str) -> "Address":
        if not (match := _PATH.fullmatch(path)):
            raise InputError(f"{excerpt(path)} is no path like tinker://MODEL/weights/NAME")
        return cls(*match.groups())

    @classmethod
    def new(cls, model: str, kind: Kind, name: str | None) -> "Address":
        if not re.fullmatch(_NAME, name or ""):
            rule = "up to 200 letters, digits and _ . , : = + @ -, and must begin with one of the first three"
            raise InputError(f"the name {excerpt(name)} must have {rule}")
        return cls(model, kind, str(name))

    def __str__(self) -> str:
        return f"tinker://{'/'.join(self)}"


class Store:
    def __init__(self, run_folder: Path) -> None:
        self.root = run_folder.resolve() / "tinker"
        self.scratch = self.root / ".scratch"  # for drafts, and for the weights of samplers that have no name
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(parents=True)
        for previous in self.root.glob("*/*/.*.previous"):  # a replacement may have been cut off between its renames
            folder = previous.with_name(previous.name[1:].removesuffix(".previous"))
            if folder.exists():
                shutil.rmtree(previous)
            else:
                previous.rename(folder)

    def folder(self, address: Address) -> Path:
        return self.root.joinpath(*address)

    def new_draft(self) -> Path:
        return self.scratch / secrets.token_hex(12)

    def publish(self, draft: Path, address: Address, facts: Facts) -> None:
        """It appears whole, or not at all."""
        (draft / FACTS).write_text(facts.model_copy(update={"time": datetime.now(UTC)}).model_dump_json(indent=1))
        folder = self.folder(address)
        folder.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(draft_of(folder), ignore_errors=True)
        draft.rename(draft_of(folder))
        replace_folder(folder)

    def facts(self, address: Address) -> Facts:
        try:
            return Facts.model_validate(json.loads((self.folder(address) / FACTS).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound(f"this server has nothing saved at {address}") from None
        except (ValueError, ValidationError):
            raise InputError(f"the {FACTS} of {address} is damaged, or is of a later release") from None

    def delete(self, address: Address) -> None:
        if not self.folder(address).exists():
            raise NotFound(f"this server has nothing saved at {address}")
        shutil.rmtree(self.folder(address).rename(self.new_draft()))

    def addresses(self, model: str | None = None) -> list[Address]:
        """Of one model, or of all. The newest come first."""
        if model is not None and not re.fullmatch(_NAME, model):
            return []
        files = sorted(self.root.glob(f"{model or '*'}/*/*/{FACTS}"), key=lambda file: -file.stat().st_mtime_ns)
        addresses = [Address(*file.parts[-4:-1]) for file in files]
        return [address for address in addresses if self._is_readable(address)]

    def _is_readable(self, address: Address) -> bool:
        try:
            self.facts(Address.of(str(address)))
        except InputError as error:
            log.warning(f"{self.folder(address)} is left out of a list: {error}")
            return False
        return True

    def described(self, address: Address) -> types.Checkpoint:
        facts = self.facts(address)
        return types.Checkpoint(
            checkpoint_id=f"{address.kind}/{address.name}",
            checkpoint_type="training" if address.kind == "weights" else "sampler",
            time=facts.time or datetime.now(UTC),
            tinker_path=str(address),
            size_bytes=sum(file.stat().st_size for file in self.folder(address).rglob("*") if file.is_file()),
            user_metadata=facts.metadata,
            base_model=facts.base_model,
        )
