"""The shapes that TextAttack's logs take. Needs no TextAttack."""

import logging
import re
from typing import Any

from ..data.columns import plain_name
from ..data.corpus import label_name
from ..data.table import Table
from ..errors import AdvmaskError
from ..texts import Text
from .records import AttackRecord

log = logging.getLogger(__name__)

_TEXT_COLUMNS = ("originaltext", "perturbedtext")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_CHANGED = re.compile(r"\[\[(?!\[)(.*?)\]\]", re.DOTALL)
_FIELD = r"(?:\[\[\[\[|\x1b\[1m\x1b\[4m)[^\]\x1b]+(?:\]\]\]\]|\x1b\[0m\x1b\[0m): "
_PAIR = re.compile(rf"{_FIELD}(.*?)(?:<SPLIT>|>>>>|\r?\n){_FIELD}(.*)", re.DOTALL)
_RESULT = re.compile(r"^-{10,} Result \d+ -{10,} *$", re.MULTILINE)
_SUMMARY = re.compile(r"^Number of successful attacks:", re.MULTILINE)


def _text(logged: str, blank_line_splits: bool = False) -> Text:
    """`<SPLIT>` and `>>>>` part a pair only between named fields. Elsewhere the first stands for a
    newline, and the second is text."""

    def clean(part: str) -> str:
        return _CHANGED.sub(r"\1", _COLOUR.sub("", part)).replace("<SPLIT>", "\n")

    if pair := _PAIR.fullmatch(logged):
        return clean(pair[1]), clean(pair[2])
    if blank_line_splits:
        first, second = logged.replace("\r\n", "\n").split("\n\n")
        return clean(first), clean(second)
    return clean(logged)


def is_csv_log(table: Table) -> bool:
    columns = set(map(plain_name, table.columns))
    has_outcome = "resulttype" in columns or {"originaloutput", "perturbedoutput"} <= columns
    return has_outcome and {*_TEXT_COLUMNS} <= columns


def _number(cell: Any) -> int | None:
    name = label_name(cell)
    return int(name) if name and name.isdecimal() else None


def _succeeded(source: str, cells: dict[str, Any]) -> bool:
    if "resulttype" not in cells:
        return label_name(cells["originaloutput"]) != label_name(cells["perturbedoutput"])
    outcome = plain_name(str(cells["resulttype"]))
    if outcome not in ("successful", "failed", "skipped", "maximized"):
        raise AdvmaskError(
            f"{source} has the result_type {cells['resulttype']!r}, not TextAttack's"
        )
    return outcome == "successful"


def csv_log_records(source: str, table: Table) -> list[AttackRecord]:
    rows = [
        {plain_name(name): cell for name, cell in row.cells.items()}
        for row in table.rows
        if not row.error and None not in row.cells.values()
    ]
    if len(rows) < len(table.rows):
        log.warning("Rows of %s skipped as incomplete: %d.", source, len(table.rows) - len(rows))
    # The oldest logs have no result_type, and put a blank line between a pair's sentences.
    old_pairs = all(
        "resulttype" not in cells and cells[name].replace("\r\n", "\n").count("\n\n") == 1
        for cells in rows
        for name in _TEXT_COLUMNS
    )
    return [
        AttackRecord(
            _text(cells["originaltext"], old_pairs),
            _text(cells["perturbedtext"], old_pairs),
            queries=_number(cells.get("numqueries")),
            original_label=_number(cells.get("originaloutput")),
            perturbed_label=_number(cells.get("perturbedoutput")),
        )
        for cells in rows
        if _succeeded(source, cells)
    ]


def is_text_log(table: Table) -> bool:
    first_lines = (row.cells.get("text") for row in table.rows[:20])
    return any(isinstance(line, str) and _RESULT.match(line) for line in first_lines)


def text_log_records(source: str, table: Table) -> list[AttackRecord]:
    content = _SUMMARY.split("\n".join(row.cells["text"] for row in table.rows))[0]
    records = []
    for number, result in enumerate(_RESULT.split(content)[1:], 1):
        outcome, *paragraphs = re.split(r"\n *\n", result.strip())
        if re.search("FAILED|SKIPPED", outcome):
            continue
        half = len(paragraphs) // 2  # an attack leaves a text's own blank lines alone
        if not half or len(paragraphs) % 2:
            raise AdvmaskError(f"result {number} of {source} is cut short or is not two texts")
        halves = paragraphs[:half], paragraphs[half:]
        records.append(AttackRecord(_text("\n\n".join(halves[0])), _text("\n\n".join(halves[1]))))
    return records
