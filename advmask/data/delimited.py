"""CSV and TSV, on the csv module. Every cell stays the string that it was."""

import csv
import logging
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from .table import Row, Table

log = logging.getLogger(__name__)
_HEADER_WITHIN = 20  # records
_SAMPLE_LINES = 500


class _Record(NamedTuple):
    line: int
    cells: list[str]
    error: str | None = None


def _records(
    lines: list[str], delimiter: str, quoting: Any = csv.QUOTE_MINIMAL
) -> Iterator[_Record]:
    """After a stray quote it goes on from the next line, so that the quote swallows no rows."""
    done = 0
    while done < len(lines):
        start, remaining = done, map(lines.__getitem__, range(done, len(lines)))
        reader = csv.reader(remaining, delimiter=delimiter, quoting=quoting, strict=True)
        try:
            for cells in reader:
                yield _Record(done + 1, cells)
                done = start + reader.line_num
        except csv.Error as error:
            done += 1
            yield _Record(done, [lines[done - 1].rstrip("\r\n")], f"has a stray quote ({error})")


def _find_header(
    lines: list[str], delimiters: str, is_header: Callable[[list[str]], bool]
) -> tuple[str, int] | None:
    """The delimiter and record that name the text column: the widest, then the best fitting."""
    candidates = []
    for preference, delimiter in enumerate(delimiters):
        records = list(_records(lines[:_SAMPLE_LINES], delimiter))
        for index, record in enumerate(islice(records, _HEADER_WITHIN)):
            if is_header(record.cells):
                named = sum(bool(cell.strip()) for cell in record.cells)
                misfits = sum(len(later.cells) > len(record.cells) for later in records[index:])
                candidates.append((-named, index, misfits, preference, delimiter))
    return (min(candidates)[4], min(candidates)[1]) if candidates else None


def _distinct(names: list[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        while name in found:
            name += "_"
        found.append(name)
    return found


def _row(columns: list[str], record: _Record) -> Row:
    error = record.error
    if any(record.cells[len(columns) :]):
        error = (
            f"has {len(record.cells)} cells under {len(columns)} headings; put its text in quotes"
        )
    cells = dict.fromkeys(columns) | dict(zip(columns, record.cells, strict=False))
    return Row(cells, error and f"line {record.line} {error}")


def read_delimited(lines: list[str], usual: str, is_header: Callable[[list[str]], bool]) -> Table:
    csv.field_size_limit(2**31 - 1)
    delimiter, titles = _find_header(lines, usual + ",;\t|", is_header) or (usual, 0)
    records = list(_records(lines, delimiter))
    if delimiter == "\t" and any(record.error for record in records):
        # TSV has two conventions. In GLUE's, a quote is an ordinary character.
        records = list(_records(lines, delimiter, csv.QUOTE_NONE))
    if not records:
        return Table([], [])
    header, *body = records[titles:]
    columns = _distinct(header.cells)
    # Under a single heading, "" is a text; a blank line has no cell at all.
    kept = [r for r in body if any(map(str.strip, r.cells)) or len(r.cells) == len(columns) == 1]
    if titles:
        log.info("The header is on line %d; the lines above it were skipped.", header.line)
    if len(kept) < len(body):
        log.info("Empty rows skipped: %d.", len(body) - len(kept))
    return Table(columns, [_row(columns, record) for record in kept])
