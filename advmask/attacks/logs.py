"""Reads adversarial texts that were made earlier: TextAttack's logs, our own output, any table."""

import os
from typing import Any

from ..data.columns import find_text_columns, prefixed_text_columns, text_columns, text_of
from ..data.corpus import usable_rows
from ..data.options import ReadOptions
from ..data.reader import read_table
from ..data.table import Table
from ..data.writer import without_formula_guard
from ..errors import AdvmaskError
from ..texts import Text, sentences
from .records import AttackRecord
from .textattack_logs import csv_log_records, is_csv_log, is_text_log, text_log_records


def _read(source: str, options: ReadOptions) -> Table:
    def is_header(names: list[str]) -> bool:
        usual = any(prefixed_text_columns(names, prefix) for prefix in ("perturbed", ""))
        return usual or bool(find_text_columns(names, options))

    table = read_table(source, options, is_header)
    if not table.rows and not table.columns:
        raise AdvmaskError(f"{source} is empty; an attack that never succeeds writes nothing")
    return table


def _unguarded(text: Text) -> Any:
    parts = tuple(map(without_formula_guard, sentences(text)))
    return parts[0] if isinstance(text, str) else parts


def _records(source: str, table: Table, options: ReadOptions) -> list[AttackRecord]:
    """A text with no original stands as its own."""
    if is_csv_log(table):
        return csv_log_records(source, table)
    if is_text_log(table):
        return text_log_records(source, table)
    original = prefixed_text_columns(table.columns, "original")
    perturbed = prefixed_text_columns(table.columns, "perturbed")
    # The flags may have been meant for the file of authentic texts.
    perturbed = perturbed or find_text_columns(table.columns, options)
    perturbed = perturbed or text_columns(source, table.columns, ReadOptions())
    texts = [text_of(row, perturbed) for row in table.rows]
    records = []
    for index in usable_rows(source, table.rows, texts):
        row = table.rows[index]
        pair = text_of(row, original or perturbed) or texts[index], texts[index]
        if isinstance(row.cells.get("changes"), str):  # our own CSV
            pair = _unguarded(pair[0]), _unguarded(pair[1])
        records.append(AttackRecord(*pair, row.cells.get("attack")))
    return records


def read_adversarial(source: str, options: ReadOptions) -> list[AttackRecord]:
    return _records(source, _read(source, options), options)


def read_attack_log(path: str | os.PathLike[str], *, encoding: str = "utf-8") -> list[AttackRecord]:
    """The successful attacks in a TextAttack log (CSV or text) or in `advmask attack`'s output."""
    source, options = os.fspath(path), ReadOptions(encoding=encoding)
    table = _read(source, options)
    if not is_text_log(table) and not prefixed_text_columns(table.columns, "original"):
        raise AdvmaskError(
            f"{source} is not an attack log: it has neither an original_text column nor "
            "TextAttack's 'Result' lines"
        )
    return _records(source, table, options)
