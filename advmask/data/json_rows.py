"""JSON and JSON Lines. A row is an object, a string or a pair of strings."""

import json
import logging
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from .lines import FromTheTop, Line, LongLine, is_blank, too_long
from .table import Row, RowStream

log = logging.getLogger(__name__)


def _row(value: object) -> Row:
    if isinstance(value, dict):
        return Row(value)
    if isinstance(value, list) and len(value) == 2:
        return Row({"text": value[0], "text_pair": value[1]})
    return Row({"text": value})


def _filled(lines: FromTheTop) -> Iterator[tuple[int, Line]]:
    return (item for item in enumerate(lines(), 1) if not is_blank(item[1]))


def _parsed(number: int, line: Line) -> Row:
    if isinstance(line, LongLine):
        return Row({}, f"line {number} {too_long(line.length)}")
    try:
        return _row(json.loads(line))
    except (ValueError, RecursionError) as error:
        return Row({}, f"line {number} is not JSON ({getattr(error, 'msg', error)})")


def read_json_lines(lines: FromTheTop) -> RowStream:
    """A first pass finds the columns, since the last row may bring a new one."""
    columns: dict[str, None] = {}
    count, blank, malformed, first_error = 0, 0, 0, None
    for number, line in enumerate(lines(), 1):
        if is_blank(line):
            blank += 1
            continue
        row, count = _parsed(number, line), count + 1
        columns |= dict.fromkeys(row.cells)
        if row.error and isinstance(line, str):
            malformed, first_error = malformed + 1, first_error or row.error
    if malformed and malformed == count:
        raise ValueError(first_error)
    if blank:
        log.info("Empty rows skipped: %d.", blank)
    return RowStream(list(columns), (_parsed(*item) for item in _filled(lines)), count)


def holds_json_lines(lines: FromTheTop) -> bool:
    """As the .json files of Hugging Face datasets do: a whole value on a line, and then more."""
    first_two = list(islice(_filled(lines), 2))
    readable = [item for item in first_two if isinstance(item[1], str)]
    return len(first_two) == 2 and not any(_parsed(*item).error for item in readable[:1])


def read_json(stream: TextIO) -> RowStream:
    """One value, which has to be read whole."""
    try:
        value = json.loads(stream.read().removeprefix("\ufeff"))
    except MemoryError as error:
        raise ValueError("one JSON value must fit in memory, unlike JSON Lines") from error
    if isinstance(value, dict):
        value = _rows_in(value)
    rows = [_row(item) for item in (value if isinstance(value, list) else [value])]
    columns = dict.fromkeys(name for row in rows for name in row.cells)
    return RowStream(list(columns), iter(rows), len(rows))


def _rows_in(value: dict[str, object]) -> list[object]:
    """An object wraps one list of rows, or holds columns, or is itself the only row."""
    wrapped = [x for x in value.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    if len(wrapped) == 1 and "text" not in value:
        return wrapped[0]
    lists = [x for x in value.values() if isinstance(x, list)]
    if len(lists) == len(value):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*lists, strict=True)]
    indexed = {name: x for name, x in value.items() if isinstance(x, dict)}
    if len(indexed) == len(value):  # pandas' default
        keys = dict.fromkeys(key for column in indexed.values() for key in column)
        return [{name: column.get(key) for name, column in indexed.items()} for key in keys]
    return [value]
