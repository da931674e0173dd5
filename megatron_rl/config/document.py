"""YAML files and overrides, merged into one document that remembers where each key was set."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from megatron_rl.config.porting import foreign_advice
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.redaction import remember_secrets

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_NODES = 100_000
MAX_EXTENDS = 16


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does: `1e-6` is one, `010` is ten, and dates and `1:30` are text."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":int", ":float", ":timestamp"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?\d[\d_]{0,40}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?\.inf|\.nan)$", re.IGNORECASE),
    list("-+0123456789."),
)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


@dataclass
class Document:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # dotted key -> "file:line" or "command line"
    problems: list[str] = field(default_factory=list)


def read_document(path: Path, overrides: Sequence[str] = ()) -> Document:
    document = Document()
    _read_file(document, path, [])
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not re.fullmatch(rf"\w+(\.\w+){{0,{MAX_DEPTH}}}", key):
            problem = f"{key + equals!r} is not an override; write section.key=value"
            if advice := foreign_advice(key):
                problem = f"{key}: unknown key; {advice}"
            document.problems.append(f"command line: {problem}")
            continue
        try:
            # In a bare value, # is the user's text and no comment.
            bare_text = "#" in text and not text.lstrip().startswith(("'", '"', "[", "{"))
            value: Any = text if bare_text else _parse(document, text, "command line", key)
        except InputError as error:
            document.problems.append(f"{error} (in the value of {key}; put text in quotes)")
            continue
        document.origins[key] = "command line"
        for name in reversed(key.split(".")):
            value = {name: value}
        document.values = _merged(document.values, value)
    remember_secrets(document.values)
    return document


def _read_file(document: Document, path: Path, chain: list[Path]) -> None:
    if path.resolve() in chain or len(chain) >= MAX_EXTENDS:
        raise InputError(f"{path}: `extends` goes round in a circle, or through more than {MAX_EXTENDS} files")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"{path} is over the 1 MiB limit for a config; is it the right file?")
    this_file = Document(problems=document.problems)
    values = _parse(this_file, text, str(path), "")
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold sections such as `model:` and `run:`")
    if (base := values.pop("extends", None)) is not None:
        if not isinstance(base, str):
            where = this_file.origins["extends"]
            raise InputError(f"{where}: extends must be the path of one config, relative to this one")
        _read_file(document, path.parent / base, [*chain, path.resolve()])
    # A section with all its keys commented out reads as null.
    document.values = _merged(document.values, {key: {} if value is None else value for key, value in values.items()})
    document.origins |= this_file.origins


def _parse(document: Document, text: str, source: str, prefix: str) -> Any:
    visited = 0

    def visit(node: yaml.Node, key: str, depth: int) -> None:
        nonlocal visited
        visited += 1
        if depth > MAX_DEPTH or visited > MAX_NODES:
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                visit(item, f"{key}.{index}", depth + 1)
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for name, value in node.value:
                dotted = f"{key}.{name.value}".lstrip(".")
                where = source if prefix else f"{source}:{name.start_mark.line + 1}"
                if dotted in seen:
                    first = document.origins[dotted]
                    document.problems.append(f"{where}: {dotted}: duplicate key, first set at {first}; keep one")
                seen.add(dotted)
                document.origins[dotted] = where
                visit(value, dotted, depth + 1)

    try:
        if root := yaml.compose(text, _Loader):
            visit(root, prefix, 0)
        return yaml.load(text, _Loader)
    except RecursionError:
        raise InputError(f"{source}: over the limits of {MAX_DEPTH} levels and {MAX_NODES:,} values") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{source}:{mark.line + 1}" if mark and not prefix else source
        raise InputError(f"{where}: not valid YAML: {getattr(error, 'problem', error)}") from None


def _merged(base: dict[str, Any], extra: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """Mappings merge key by key. Below the sections, `{}` clears what was inherited."""
    result = dict(base)
    for key, value in extra.items():
        if isinstance(value, dict) and isinstance(result.get(key), dict) and (value or depth == 0):
            value = _merged(result[key], value, depth + 1)
        result[key] = value
    return result
