"""JSON and JSON Lines. A row is an object, a string or a pair of strings."""

import json
import logging

from .table import Row, Table

log = logging.getLogger(__name__)


def _row(value: object) -> Row:
    if isinstance(value, dict):
        return Row(value)
    if isinstance(value, list) and len(value) == 2:
        return Row({"text": value[0], "text_pair": value[1]})
    return Row({"text": value})


def read_json_lines(lines: list[str]) -> Table:
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows += [_row(json.loads(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            rows.append(Row({}, f"line {number} is not JSON ({getattr(error, 'msg', error)})"))
    if rows and all(row.error for row in rows):
        raise ValueError(rows[0].error)
    if len(rows) < len(lines):
        log.info("Empty rows skipped: %d.", len(lines) - len(rows))
    return Table.of(rows)


def read_json(lines: list[str]) -> Table:
    try:
        value = json.loads("".join(lines))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        return read_json_lines(lines)  # as Hugging Face datasets writes its .json files
    if isinstance(value, dict):
        value = _rows_in(value)
    return Table.of([_row(item) for item in (value if isinstance(value, list) else [value])])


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
