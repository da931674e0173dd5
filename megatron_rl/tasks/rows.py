"""Reads the rows of a JSONL, JSON, CSV or parquet file, each with its place in the file."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from megatron_rl.errors import InputError, excerpt

type Rows = Iterator[tuple[str, dict[str, Any]]]

MAX_TITLE_ROWS = 20
_SPACE = re.compile(r"\s*")


def read_rows(path: Path, is_header: Callable[[list[str]], bool]) -> Rows:
    """`is_header` recognises a CSV file's header among any title rows."""
    try:
        match path.suffix.lower():
            case ".jsonl" | ".ndjson" | ".json":
                yield from _json_rows(path)
            case ".csv" | ".tsv":
                yield from _csv_rows(path, is_header)
            case ".parquet":
                yield from _parquet_rows(path)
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
        raise InputError(f"{where}: not valid JSON ({getattr(error, 'msg', error)}); mend or remove the line") from None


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
    except (json.JSONDecodeError, RecursionError) as error:
        line, reason = getattr(error, "lineno", line), getattr(error, "msg", "nested too deeply")
        raise InputError(f"{path}:{line}: not valid JSON ({reason}); mend the row") from None


def _csv_rows(path: Path, is_header: Callable[[list[str]], bool]) -> Rows:
    csv.field_size_limit(2**30)
    with path.open(encoding="utf-8-sig") as file:
        head = list(itertools.islice(file, MAX_TITLE_ROWS + 1))
        skipped, delimiter, header = _find_header(head, is_header, path)
        reader = csv.reader(itertools.chain(head[skipped:], file), delimiter=delimiter, strict=True)
        where = f"{path}:{skipped + 1}"
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                    yield where, _csv_row(header, cells, where)
                where = f"{path}:{skipped + reader.line_num + 1}"
        except csv.Error as error:
            raise InputError(f'{where}: not valid CSV ({error}); close the quote, and write a quote as ""') from None


def _find_header(
    lines: Iterable[str], is_header: Callable[[list[str]], bool], path: Path
) -> tuple[int, str, list[str]]:
    candidates = [
        (number, delimiter, cells)
        for number, line in enumerate(lines, 1)
        for delimiter in ",;\t|"
        if is_header(cells := [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])])
    ]
    if not candidates:
        raise InputError(
            f"{path}: no header in the first {MAX_TITLE_ROWS + 1} lines names a prompt; set data.prompt_key"
        )
    # A title may be a column's name too, but stands alone on its line.
    wide = [candidate for candidate in candidates if sum(map(bool, candidate[2])) > 1]
    number, delimiter, header = (wide or candidates)[0]
    names = [name.lower() for name in header if name]
    if len(set(names)) < len(names):
        raise InputError(f"{path}:{number}: two columns have the same name; rename one")
    return number, delimiter, header


def _csv_row(header: list[str], cells: list[str], where: str) -> dict[str, Any]:
    named = max(index for index, name in enumerate(header) if name) + 1
    if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
        raise InputError(f"{where}: {len(cells)} cells under {len(header)} columns; quote text that holds a separator")
    return {name: cell for name, cell in zip(header, cells) if name}


def _parquet_rows(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(4096)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}: row {number}", row
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a readable parquet file ({error})") from None
