"""From a YAML file to a checked Config, with every problem reported at once."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megatron_rl.algorithms.loss_config import RETIRED_KEYS
from megatron_rl.config.architecture import (
    Architecture,
    HubUnavailable,
    model_folder,
    parse_architecture,
    read_architecture,
)
from megatron_rl.config.checks import Finding, cautions, conflicts
from megatron_rl.config.document import Document, read_document
from megatron_rl.config.published import PUBLISHED_CONFIGS
from megatron_rl.config.schema import Config, Section
from megatron_rl.errors import InputError, excerpt, suggestion


@dataclass
class Inspection:
    """A config in which refused keys fell back to their defaults, so that the rest can still be checked."""

    document: Document
    config: Config
    architecture: Architecture | None
    refused: set[str]
    problems: list[str]
    cautions: list[str] = field(default_factory=list)
    has_model_files: bool = True

    def sound(self, keys: str) -> bool:
        """Whether none of these keys, nor a section around or a key inside them, was refused."""
        pairs = [(f"{key}.", f"{bad}.") for key in keys.split() for bad in self.refused]
        return not any(key.startswith(bad) or bad.startswith(key) for key, bad in pairs)

    def report(self, key: str, message: str) -> None:
        origin = self.document.origins.get(key)
        self.problems.append(f"{origin}: {key}: {message}" if origin else f"{key}: {message}")

    def report_findings(self, findings: Iterable[Finding]) -> None:
        """Leaves out those that may only follow from a refused key's fallback."""
        for keys, message in findings:
            if self.sound(keys):
                self.report(keys.split()[0], message)

    @contextmanager
    def checking(self, key: str) -> Iterator[None]:
        """Reports an InputError under `key` and goes on."""
        try:
            yield
        except InputError as error:
            self.report(key, str(error))

    def raise_problems(self) -> None:
        if count := len(self.problems):
            raise InputError(f"{count} problem{'s' * (count > 1)}:\n" + "\n".join(f"- {p}" for p in self.problems))


def inspect_config(path: Path, overrides: Sequence[str], hub_optional: bool = False) -> Inspection:
    document = read_document(path, overrides)
    values = copy.deepcopy(document.values)
    if isinstance(values.setdefault("model", {}), dict):
        findings = section_findings(Config, values)
    else:
        findings = [*section_findings(Config, values), Finding("model.path", "is required")]
    for finding in findings:
        _remove(values, finding.keys.split("."))
    values.setdefault("model", {}).setdefault("path", "unset")
    refused = {finding.keys for finding in findings}
    inspection = Inspection(document, Config.model_validate(values), None, refused, list(document.problems))
    for finding in findings:
        inspection.report(*finding)
    if inspection.sound("model.path"):
        name = inspection.config.model.path
        with inspection.checking("model.path"):
            try:
                inspection.architecture = read_architecture(model_folder(name))
            except HubUnavailable:
                if not hub_optional or name not in PUBLISHED_CONFIGS:
                    raise
                inspection.architecture, inspection.has_model_files = parse_architecture(PUBLISHED_CONFIGS[name]), False
                inspection.cautions.append(f"the hub did not give {name}: its known shape was checked, but no prompt")
    inspection.cautions += cautions(inspection.config)
    inspection.report_findings(conflicts(inspection.config, inspection.architecture))
    return inspection


def parse_section[S: Section](section: type[S], name: str, values: Any) -> S:
    """For settings that come from Python arguments."""
    if findings := section_findings(section, values):
        raise InputError("\n".join(f"{f'{name}.{key}'.strip('.')}: {message}" for key, message in findings))
    return section.model_validate(values)


def section_findings(section: type[Section], values: Any) -> list[Finding]:
    try:
        section.model_validate(values)
    except ValidationError as error:
        messages: dict[str, str] = {}
        for problem in error.errors():
            key, owner = _locate(section, problem["loc"])
            messages.setdefault(key, _explain(problem, key, owner))
        return [Finding(*item) for item in messages.items()]
    return []


def schema_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key with its pydantic field."""
    for name, info in section.model_fields.items():
        if inner := _subsection(section, name):
            yield from schema_keys(inner, f"{prefix}{name}.")
        else:
            yield prefix + name, info


def _subsection(section: type[Section], name: Any) -> type[Section] | None:
    kind = getattr(section.model_fields.get(name), "annotation", None)
    return kind if isinstance(kind, type) and issubclass(kind, Section) else None


def _locate(section: type[Section], location: tuple[Any, ...]) -> tuple[str, type[Section]]:
    """Cuts pydantic's location at the config key, dropping list indices and union branches."""
    for depth, name in enumerate(location):
        inner = _subsection(section, name)
        if inner is None or depth == len(location) - 1:
            return ".".join(map(str, location[: depth + 1])), section
        section = inner
    return "", section


def _explain(problem: Any, key: str, owner: type[Section]) -> str:
    name, value = key.rpartition(".")[2], problem["input"]
    if problem["type"] == "missing":
        return "is required"
    if problem["type"] == "model_type":
        return f"must be a section of keys, not {excerpt(value)}"
    if problem["type"] not in ("extra_forbidden", "invalid_key"):
        return f"{problem['msg'].replace('Input should', 'must')}, not {excerpt(value)}"
    if name in RETIRED_KEYS and key != "optimizer.beta":
        return f"unknown key; {RETIRED_KEYS[name]}"
    if name.startswith(("eps_clip", "clip_low", "clip_high", "clip_ratio", "tau_")):
        return "unknown key; a loss's settings go under algorithm.loss_fn_config"
    elsewhere = [known for known, _ in schema_keys() if f".{known}".endswith(f".{key}") or known.endswith(f".{name}")]
    hint = f"; did you mean {' or '.join(elsewhere)}?" if elsewhere else suggestion(name, owner.model_fields)
    return f"unknown key{hint or '; the keys here are ' + ', '.join(owner.model_fields)}"


def _remove(values: dict[Any, Any], path: list[str]) -> None:
    for key in list(values):
        if str(key) == ".".join(path):
            del values[key]
        elif key == path[0] and isinstance(values[key], dict):
            _remove(values[key], path[1:])
