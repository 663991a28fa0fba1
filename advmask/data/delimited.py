"""CSV and TSV, on the csv module. Every cell stays the string that it was."""

import csv
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import Any, NamedTuple

from .lines import MOST_ROW_CHARACTERS, FromTheTop, Line, LongLine, is_blank, too_long
from .table import Row, RowStream

log = logging.getLogger(__name__)
_HEADER_WITHIN = 20  # records
_SAMPLE_LINES = 500
_LONGEST_NAME = 2000  # matching a huge text against every usual name takes seconds
_STRAY_QUOTE = "has a stray quote"


class _Record(NamedTuple):
    line: int
    cells: list[str]
    error: str | None = None


class _Feed:
    """Gives csv its lines, and can go back to the second line of the record that it is in."""

    def __init__(self, lines: FromTheTop) -> None:
        self._from_the_top, self._lines = lines, lines()
        self._unread: list[Line] = []  # the next one last
        self.taken = 0
        self.start_record()

    def start_record(self) -> None:
        self.first, self.length = self.taken + 1, 0
        self.held: list[Line] = []

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        while True:
            line = self._unread.pop() if self._unread else next(self._lines)
            self.taken += 1
            self.length += line.length if isinstance(line, LongLine) else len(line)
            if self.taken == self.first or self.length <= MOST_ROW_CHARACTERS:
                self.held.append(line)
            if isinstance(line, LongLine):
                line = '"' if line.quotes % 2 else "x"
            # Of a record that is too long, csv sees only the lines that can start or end it.
            fits = self.length <= MOST_ROW_CHARACTERS
            if fits or self.taken == self.first or '"' in line.replace('""', ""):
                return line

    def back_to_second_line(self) -> None:
        if len(self.held) > self.taken - self.first:
            self._unread += self.held[:0:-1]
        else:
            self._lines, self._unread = islice(self._from_the_top(), self.first, None), []
        self.taken = self.first


def _records(
    lines: FromTheTop, delimiter: str, quoting: Any = csv.QUOTE_MINIMAL
) -> Iterator[_Record]:
    """After a stray quote it goes on from the next line, so that the quote swallows no rows."""
    feed = _Feed(lines)
    reader = csv.reader(feed, delimiter=delimiter, quoting=quoting, strict=True)
    while True:
        feed.start_record()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            feed.back_to_second_line()
            if isinstance(line := feed.held[0], LongLine):
                yield _Record(feed.first, [], too_long(line.length))
            else:
                yield _Record(feed.first, [line.rstrip("\r\n")], f"{_STRAY_QUOTE} ({error})")
        else:
            if feed.length > MOST_ROW_CHARACTERS:
                yield _Record(feed.first, [], too_long(feed.length))
            else:
                yield _Record(feed.first, cells)


def _find_header(
    lines: FromTheTop, delimiters: str, is_header: Callable[[list[str]], bool]
) -> tuple[str, int] | None:
    """The delimiter and record that name the text column: the widest, then the best fitting."""
    sample, room = [], MOST_ROW_CHARACTERS
    for line in islice(lines(), _SAMPLE_LINES):
        sample.append(line)
        if (room := room - (line.length if isinstance(line, LongLine) else len(line))) < 0:
            break
    candidates = []
    for preference, delimiter in enumerate(dict.fromkeys(delimiters)):
        records = list(_records(sample.__iter__, delimiter))
        for index, record in enumerate(islice(records, _HEADER_WITHIN)):
            if is_header([cell[:_LONGEST_NAME] for cell in record.cells]):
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


def _is_empty(columns: list[str], record: _Record) -> bool:
    # Under a single heading, "" is a text; a blank line has no cell at all.
    is_text = len(record.cells) == len(columns) == 1
    return not (record.error or is_text or any(map(str.strip, record.cells)))


def read_delimited(
    lines: FromTheTop, usual: str, is_header: Callable[[list[str]], bool]
) -> RowStream:
    csv.field_size_limit(2**31 - 1)
    blank = sum(1 for _ in takewhile(is_blank, lines()))
    delimiter, titles = _find_header(lines, usual + ",;\t|", is_header) or (usual, blank)
    quoting: Any = csv.QUOTE_MINIMAL
    if delimiter == "\t" and any(_STRAY_QUOTE in (r.error or "") for r in _records(lines, "\t")):
        quoting = csv.QUOTE_NONE  # TSV has two conventions. In GLUE's, a quote is only a character.
    records = islice(_records(lines, delimiter, quoting), titles, None)
    if (header := next(records, None)) is None:
        return RowStream([], iter(()), 0)
    if header.error and not header.cells:
        raise ValueError(f"line {header.line} {header.error}")
    columns = _distinct(header.cells)
    empty = Counter(_is_empty(columns, record) for record in records)
    if titles:
        log.info("The header is on line %d; the lines above it were skipped.", header.line)
    if empty[True]:
        log.info("Empty rows skipped: %d.", empty[True])
    body = islice(_records(lines, delimiter, quoting), titles + 1, None)
    rows = (_row(columns, record) for record in body if not _is_empty(columns, record))
    return RowStream(columns, rows, empty[False])
