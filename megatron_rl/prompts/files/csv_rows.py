"""Reads CSV and TSV files as spreadsheets and scripts write them: with titles above the header, and totals below."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megatron_rl.prompts.files.long_lines import MAX_LINE_BYTES, refuse_long_lines
from megatron_rl.runtime import log
from megatron_rl.runtime.errors import InputError, counted, excerpt

type Rows = Iterator[tuple[str, dict[str, Any]]]
type Record = tuple[int, tuple[str, ...]]  # its first line, and its cells

MAX_TITLE_ROWS = 20
MAX_HEADER_CHARACTERS = 2**22
MAX_CELL_CHARACTERS = 200  # in a total row
_DECIMAL_COMMA = re.compile(r"-?(\d++|\d{1,3}([.\s]\d{3})+),\d+%?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_THOUSANDS_POINTS = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+")
# What a total row holds: a label, formulas over a range, and figures.
_LABEL = re.compile(
    r"\s*+(grand |sub-? ?|overall )?(totals?|totale|totaal|sum|summ[ae]|som(me|ma)?|suma|gesamt(summe|ergebnis)?"
    r"|insgesamt|zwischensumme|average|mittelwert|moyenne|count|合计|总计|合計|総計|합계|итого|всего)"
    r"( (général|general|geral|count|points|score|marks|questions|items|rows))?( \(\d+( [a-z]+)?\))?(\s*:[\s\d]*|\s*)",
    re.IGNORECASE,
)
_FORMULA = re.compile(r"=[A-Z.]+\((\d+[,;] ?)?(\$?[A-Z]+\$?\d*:\$?[A-Z]+\$?\d*|\w*\[.*\])\)", re.IGNORECASE)
_FIGURE = re.compile(
    r"[-$€£]*\d+([.,'\s]\d{3})*([.,]\d+)?(E[-+]?\d+)?( ?[%$€£]| [a-z]+)?|#[A-Z/0]+[!?]?|-", re.IGNORECASE
)


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def csv_rows(path: Path, header_names: Collection[str] | None) -> Rows:
    refuse_long_lines(path)
    csv.field_size_limit(MAX_LINE_BYTES)  # a cell may span lines
    with path.open(encoding="utf-8-sig") as file:
        lines = [line.removeprefix("\ufeff") for line in file]  # marks come where files were joined
    header = _find_header(lines, header_names, path)
    name = str(path)
    tables = _tables(_records(lines, header, name), header.cells)
    del lines
    rows = [row for names, records in tables for row in _rows(_without_totals(records, names, name), names, name)]
    if not rows:
        return
    _restore_whole_numbers([row for _, row in rows])
    yield from _with_decimal_points(rows) if header.delimiter == ";" else rows


def _find_header(lines: list[str], names: Collection[str] | None, path: Path) -> Header:
    candidates = [
        Header(number, delimiter, [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))])
        for number, line in enumerate(lines[: MAX_TITLE_ROWS + 1], 1)
        if line.strip() and len(line) <= MAX_HEADER_CHARACTERS
        for delimiter in ",;\t|"
    ]
    header = _by_shape(candidates, lines, path) if names is None else _by_name(candidates, names, path)
    found = _name_set(header.cells)
    if len(set(found)) < len(found):
        raise InputError(f"{path}:{header.line}: two columns have the same name; rename one")
    return header


def _name_set(cells: Iterable[str]) -> list[str]:
    return sorted(filter(None, map(_plain_name, cells)))


def _plain_name(cell: str) -> str:
    return cell.strip(" \t\ufeff").lower()


def _width(cells: list[str]) -> int:
    """Without the empty cells at the end."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _by_name(candidates: list[Header], names: Collection[str], path: Path) -> Header:
    named = [header for header in candidates if any(cell.lower() in names for cell in header.cells)]
    if not named:
        raise InputError(
            f"{path}: no header in the first {MAX_TITLE_ROWS + 1} lines names a prompt; set data.prompt_key"
        )
    # A title may be a column's name too, but stands alone on its line.
    return next((header for header in named if len(_name_set(header.cells)) > 1), named[0])


def _by_shape(candidates: list[Header], lines: list[str], path: Path) -> Header:
    """The first line that is as wide as the rows below it. In a file of one column, that is the first line."""
    ordered = sorted(candidates, key=lambda header: (header.line, -len(header.cells)))
    tables = (header for header in ordered if len(_name_set(header.cells)) > 1 and _tops_a_table(header, lines))
    header = next(itertools.chain(tables, ordered), Header(1, ",", []))
    names = _name_set(header.cells)
    if not names or not all(re.search(r"[^\W\d]", name) for name in names):
        raise InputError(f"{path}:{header.line}: expected a header; make the first line name every column in words")
    return header


def _tops_a_table(header: Header, lines: list[str]) -> bool:
    below = csv.reader(itertools.islice(lines, header.line, None), delimiter=header.delimiter, skipinitialspace=True)
    try:
        rows = list(itertools.islice(filter(_width, below), 3))
    except csv.Error:
        return False
    # A title may be as wide as the table, as in "Sums, week 3". Then a gap and plain names follow it.
    if rows and not lines[header.line].strip(",;|\t \n") and _are_names(rows[0]) and not _are_names(header.cells):
        return False
    return bool(rows) and all(_width(row) <= _width(header.cells) <= len(row) for row in rows)


def _are_names(cells: list[str]) -> bool:
    return all(cell.strip().isidentifier() for cell in cells if cell.strip())


def _records(lines: list[str], header: Header, file: str) -> Iterator[Record]:
    start, delimiter, names = header
    spaced = delimiter != "\t" and lines[start - 1].count(f"{delimiter} ") == len(names) - 1 > 0  # as in "a, b"

    def may_be_unquoted(line: str) -> bool:
        """Many TSV files know no quoting, so that a quote in them is plain text."""
        return delimiter == "\t" and line.count("\t") + 1 == len(names) > 1

    failed_at = 0  # a quote that is left open before this line fails there too, and need not be followed again
    while start < len(lines):
        offset = start
        stop = start + 1 if start + 1 < failed_at else len(lines)
        remaining = map(lines.__getitem__, range(start, stop))
        reader = csv.reader(remaining, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        try:
            for cells in reader:
                end = offset + reader.line_num
                if end > start + 1 and may_be_unquoted(lines[start]):
                    taken = [line for line in lines[start + 1 : end] if line.strip()]
                    if taken and all(map(may_be_unquoted, taken)):
                        raise InputError(
                            f"{file}:{start + 1}: a quote opens here and takes in {len(taken)} further lines that "
                            'look like rows; enclose this field in quotes and write its own as "", or use JSONL'
                        )
                yield start + 1, tuple(cells)
                start = end
        except csv.Error as error:
            if not may_be_unquoted(lines[start]):
                raise InputError(
                    f'{file}:{start + 1}: not valid CSV ({error}); close the quote, and write a quote as ""'
                ) from None
            failed_at = max(failed_at, offset + reader.line_num)
            yield start + 1, tuple(lines[start].rstrip("\n").split("\t"))
            start += 1


def _tables(records: Iterator[Record], header: list[str]) -> list[tuple[list[str], list[Record]]]:
    """Where files were joined the header repeats, perhaps with its columns in another order."""
    spelling = {name.lower(): name for name in header if name}
    names = _name_set(header)
    tables: list[tuple[list[str], list[Record]]] = [(header, [])]
    for record in records:
        cells = record[1]
        first = next(filter(str.strip, cells), "")
        if not first:
            continue
        if _plain_name(first) in spelling and _name_set(cells) == names:
            tables.append(([spelling.get(_plain_name(cell), "") for cell in cells], []))
        else:
            tables[-1][1].append(record)
    return tables


def _rows(records: list[Record], header: list[str], file: str) -> Rows:
    # A header that ends in a separator has no further column: text under it has slipped there.
    columns = _width(header)
    names = header[:columns]
    unnamed = [index for index, name in enumerate(names) if not name]
    for index in unnamed:  # pandas gives no name to its column of row numbers
        texts = ((line, cell) for line, cells in records for cell in cells[index : index + 1] if cell.strip())
        if lost := next(((line, cell) for line, cell in texts if index or not cell.isdecimal()), None):
            log.warning(f"{file}:{lost[0]}: {excerpt(lost[1])} is not read, since column {index + 1} has no name")
    for line, cells in records:
        if len(cells) != columns and (len(cells) < columns or any(map(str.strip, cells[columns:]))):
            raise InputError(
                f"{file}:{line}: {len(cells)} cells under {columns} columns; quote text that holds a separator, "
                "and give every column a name"
            )
        row = dict(zip(names, cells))
        if unnamed:
            del row[""]
        yield f"{file}:{line}", row


def _restore_whole_numbers(rows: list[dict[str, Any]]) -> None:
    """pandas writes 41 as 41.0 in a column that has a gap."""
    for name in rows[0]:
        filled = [row for row in rows if row[name]]
        if len(filled) < len(rows) and all(re.fullmatch(r"-?\d+\.0", row[name]) for row in filled):
            for row in filled:
                row[name] = row[name].removesuffix(".0")


def _with_decimal_points(rows: list[tuple[str, dict[str, Any]]]) -> Rows:
    """Spreadsheets separate cells with semicolons where they write a half as 0,5."""
    for name in rows[0][1]:
        numbers = [(where, row) for where, row in rows if _DECIMAL_COMMA.fullmatch(row[name].strip())]
        if decimal := next(((where, row) for where, row in numbers if not _THOUSANDS.fullmatch(row[name])), None):
            where, row = decimal
            log.warning(
                f"{where}: {excerpt(row[name])} and its like in {name} are read as decimals; write a pair as a, b"
            )
            unclear = [(where, row) for where, row in rows if _THOUSANDS_POINTS.fullmatch(row[name])]
            for _, row in numbers:
                row[name] = re.sub(r"[.\s]", "", row[name]).replace(",", ".")
        else:
            unclear = numbers
        for where, row in unclear[:1]:
            log.warning(
                f"{where}: {row[name]} in {name} is left as it is, but may be a decimal or a whole number; "
                "write decimals with a point, and thousands without a separator"
            )
    yield from rows


def _without_totals(records: list[Record], header: list[str], file: str) -> list[Record]:
    """A table's last rows may be totals. So may others, unless its prompts may be single words like the labels."""
    end = len(records)
    while end > 1 and _is_total(records[end - 1][1], header):
        end -= 1
    labelled = [record for record in records[:end] if _LABEL.fullmatch(record[1][0]) and _is_total(record[1], header)]
    if labelled and sum(" " in cells[0].strip() for _, cells in records[:end]) < (end - len(labelled)) / 2:
        labelled = []
    totals = dict(labelled + records[end:])
    if not totals:
        return records
    first, *others = totals
    further = f", and so are {counted(len(others), 'further line')}: {excerpt(others)}" if others else ""
    log.warning(
        f"{file}:{first}: {excerpt(list(totals[first]))} is left out as a spreadsheet's total row{further}. "
        "If it is a prompt, reword it or use JSONL"
    )
    return [record for record in records if record[0] not in totals]


def _is_total(cells: tuple[str, ...], header: list[str]) -> bool:
    """It holds figures and one label, or else figures, a formula and a gap."""
    if not header[0] and _LABEL.fullmatch(cells[0]):  # in pandas' index; its sum of a column of text is text
        return True
    if max(map(len, cells)) > MAX_CELL_CHARACTERS:
        return False
    filled = [cell.strip() for cell in cells if cell.strip()]
    not_figures = [cell for cell in filled if not _FIGURE.fullmatch(cell)]
    texts = [cell for cell in not_figures if not _FORMULA.fullmatch(cell)]
    if texts:
        return len(texts) == 1 and bool(_LABEL.fullmatch(texts[0]))
    return bool(not_figures) and len(filled) < sum(map(bool, header))
