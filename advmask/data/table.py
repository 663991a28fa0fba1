"""Rows as they were in the user's file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Row(NamedTuple):
    cells: dict[str, Any]
    error: str | None = None  # why it could not be read


@dataclass
class Table:
    columns: list[str]
    rows: list[Row]
    arrow_types: dict[str, Any] = field(default_factory=dict)  # where the file had them


@dataclass
class RowStream:
    """A table whose columns are all known, and whose rows are read as they are asked for."""

    columns: list[str]
    rows: Iterator[Row]
    count: int | None  # None for lines from a pipe
    arrow_types: dict[str, Any] = field(default_factory=dict)
