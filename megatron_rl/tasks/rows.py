"""Reads the rows of a JSONL, JSON, CSV or parquet file, each with its place in the file."""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_rl.errors import InputError, excerpt
from megatron_rl.tasks.csv_rows import Rows, csv_rows

_SPACE = re.compile(r"\s*")


def read_rows(path: Path, is_header: Callable[[list[str]], bool]) -> Rows:
    """`is_header` recognises a CSV file's header among any title rows."""
    try:
        match path.suffix.lower():
            case ".jsonl" | ".ndjson" | ".json":
                yield from _json_rows(path)
            case ".csv" | ".tsv":
                yield from csv_rows(path, is_header)
            case ".parquet":
                from megatron_rl.tasks.parquet_rows import parquet_rows  # a replay needs no pyarrow

                yield from parquet_rows(path)
            case _:
                raise InputError(f"{path}: the name must end in .jsonl, .json, .csv, .tsv or .parquet")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        with path.open("rb") as file:
            line = next(n for n, raw in enumerate(file, 1) if raw.decode(errors="ignore").encode() != raw)
        raise InputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def parse_object(line: str | bytes, where: str) -> dict[str, Any]:
    try:
        return _object(json.loads(line), where)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: {_json_problem(error)}; mend or remove the line") from None


def _json_problem(error: Exception) -> str:
    if type(error) is ValueError:
        return f"an integer has more than {sys.get_int_max_str_digits():,} digits, and so must stand in quotes"
    return (
        f"not valid JSON ({'nested too deeply' if isinstance(error, RecursionError) else getattr(error, 'msg', error)})"
    )


def _object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where}: a row must be a JSON object, not {excerpt(value)}")
    return value


def _json_rows(path: Path) -> Rows:
    """Either name may hold either form: `datasets` writes lines into .json files."""
    with path.open(encoding="utf-8-sig") as file:
        is_list = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if is_list:
            yield from _json_list(file.read(), path)
            return
        for number, line in enumerate(file, 1):
            line = line.removeprefix("\ufeff")  # where files were joined
            if line.strip() == "{":
                raise InputError(f"{path}:{number}: expected a list of rows, or one whole row on each line")
            if line.strip():
                yield f"{path}:{number}", parse_object(line, f"{path}:{number}")


def _json_list(text: str, path: Path) -> Rows:
    """One element at a time, which gives line numbers and never holds every row as objects."""

    def skip_space(start: int) -> int:
        return _SPACE.match(text, start).end()  # type: ignore[union-attr]

    decoder, position, line, counted = json.JSONDecoder(), skip_space(text.index("[") + 1), 1, 0
    try:
        while text[position : position + 1] != "]":
            line, counted = line + text.count("\n", counted, position), position
            value, position = decoder.raw_decode(text, position)
            yield f"{path}:{line}", _object(value, f"{path}:{line}")
            position = skip_space(position)
            if text[position : position + 1] == ",":
                position = skip_space(position + 1)
            elif text[position : position + 1] != "]":
                raise json.JSONDecodeError("expected a comma or the closing bracket", text, position)
        if skip_space(position + 1) < len(text):
            raise json.JSONDecodeError("text after the list of rows", text, skip_space(position + 1))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}:{getattr(error, 'lineno', line)}: {_json_problem(error)}; mend the row") from None
