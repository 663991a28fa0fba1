"""Rows as they were in the user's file."""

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

    @classmethod
    def of(cls, rows: list[Row]) -> "Table":
        return cls(list(dict.fromkeys(name for row in rows for name in row.cells)), rows)
