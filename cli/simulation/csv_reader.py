"""Reads a table as people and spreadsheets save it, and names the line of every fault."""

import csv
import decimal
import io
import pathlib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuslice.text import spelling, yaml_reader

_MOST_BYTES = 256 * 2**20
_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 20
_GROUPED = re.compile(r"[1-9]\d{0,2}([,' ])\d{3}(\1\d{3})*(\.0+)?|[1-9]\d{0,2}(\.\d{3})+(,0+)?")
_REMARK = re.compile(r"```|#(?![A-Z/0]+[!?]?$)")  # a code fence or a comment, but not an error such as #N/A
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_NUMBER = re.compile(r"\+?\d{1,20}([.,]\d{1,20})?([eE]\+?\d{1,2})?")


class Row(NamedTuple):
    source: str
    line: int
    cells: dict[str, str]

    def error(self, column: str, problem: str) -> yaml_reader.DocumentError:
        value = spelling.quote(self.cells[column])
        return yaml_reader.DocumentError(self.source, self.line, f"{column} is {value}; {problem}")

    def number(self, column: str, most: int, *, empty: int | None = None) -> int:
        text = self.cells[column]
        if not text and empty is not None:
            return empty
        if grouped := _GROUPED.fullmatch(text):
            text = re.sub(r"\D", "", text.removesuffix(grouped[3] or grouped[5] or ""))
        value = decimal.Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
        if value is None or value > most or value != int(value):
            raise self.error(column, f"write a whole number from 0 to {most}, without a unit")
        return int(value)


def read(path: pathlib.Path, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """The rows below the header, with those columns. An optional column that is absent reads as empty."""
    source = str(path)
    text = _text(path)
    delimiter, header_line, header = _header(text, required)
    _check_header(header, required, optional, source, header_line)
    positions = {column: header.index(column) for column in (*required, *optional) if column in header}
    needed = 1 + max(positions[column] for column in required)
    for line, cells in _records(text, delimiter, source):
        if line <= header_line or not any(cells) or _REMARK.match(cells[0]):
            continue
        if _TOTAL.fullmatch(cells[0]):
            problem = f"{spelling.quote(cells[0])} looks like a row of totals; remove it"
            raise yaml_reader.DocumentError(source, line, problem)
        if len(cells) < needed or any(cells[len(header) :]):
            problem = (
                f"{spelling.quote(delimiter.join(cells))} has {len(cells)} values, and the header has "
                f"{len(header)}; give one for each column, and quote any that holds {delimiter!r}"
            )
            raise yaml_reader.DocumentError(source, line, problem)
        cells += [""] * (len(header) - len(cells))
        found = {column: cells[position] for column, position in positions.items()}
        if _key(found[required[0]]) != required[0]:  # joined files repeat their header
            yield Row(source, line, dict.fromkeys(optional, "") | found)


def _text(path: pathlib.Path) -> str:
    content = yaml_reader.read_file(path, "give a CSV file", _MOST_BYTES)
    if len(content) > _MOST_BYTES:
        raise yaml_reader.DocumentError(str(path), None, f"it is over {_MOST_BYTES >> 20} MiB; use a sample")
    text = yaml_reader.to_text(content)
    if "\0" in text:
        raise yaml_reader.DocumentError(str(path), None, "it is not text; save it as CSV in UTF-8")
    return text.rstrip("\x1a")


def _clean(cell: str) -> str:
    return (
        cell.strip() if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("\u200b", "").strip()
    )


def _key(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", _clean(cell).strip("\"'# ").casefold())


def _header(text: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter and the line that give the most of the required columns, and all its columns."""
    lines = [(number, line) for number, line in enumerate(text.split("\n", 1000)[:1000], 1) if line.strip()]
    candidates = [
        (delimiter, number, [_key(cell) for cell in next(csv.reader([line[:10_000]], delimiter=delimiter))])
        for number, line in lines[:_LINES_BEFORE_HEADER]
        for delimiter in _DELIMITERS
    ]
    return max(candidates, key=lambda candidate: len(set(required) & set(candidate[2])), default=(",", 1, []))


def _check_header(
    header: list[str], required: Sequence[str], optional: Sequence[str], source: str, line: int
) -> None:
    others = [column for column in header if column not in (*required, *optional)]
    for column in (*required, *optional):
        if header.count(column) > 1:
            raise yaml_reader.DocumentError(source, line, f"there are two columns {column!r}; keep one")
        if column in header:
            continue
        if typo := spelling.nearest(column, others, cutoff=0.85):
            raise yaml_reader.DocumentError(
                source, line, f"unknown column {typo!r}; did you mean {column!r}?"
            )
        if column in required:
            problem = f"there is no column {column!r}; start with a header that has {','.join(required)}"
            raise yaml_reader.DocumentError(source, line, problem)


def _records(text: str, delimiter: str, source: str) -> Iterator[tuple[int, list[str]]]:
    # Blanks after a closing quote are harmless, but strict reading is needed to catch an unclosed one.
    text = re.sub(rf'(?m)" +(?={re.escape(delimiter)}|$)', '"', text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, [_clean(cell) for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise yaml_reader.DocumentError(source, line, f"not valid CSV: {error}; check the quotes") from error
