"""Finds the text and label columns by their usual names, in any letter case."""

import re
from collections.abc import Sequence
from typing import Any

from ..errors import AdvmaskError
from .options import ReadOptions
from .table import Row

_PAIRS = (
    *(("text", "textpair"), ("sentence1", "sentence2"), ("premise", "hypothesis")),
    *(("question1", "question2"), ("question", "sentence"), ("text1", "text2")),
    *(("texta", "textb"), ("sentencea", "sentenceb"), ("question", "passage")),
)
_SINGLES = ("text", "sentence", "review", "content", "comment", "message", "tweet", "question")
_LABELS = ("label", "labels", "goldlabel", "class", "category", "target", "sentiment")


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _find(columns: Sequence[str], name: str) -> str | None:
    alike = (column for column in columns if plain_name(column) == plain_name(name))
    return name if name in columns else next(alike, None)


def _find_all(columns: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    found = tuple(column for name in names if (column := _find(columns, name)) is not None)
    return found if len(found) == len(names) else ()


def prefixed_text_columns(columns: Sequence[str], prefix: str) -> tuple[str, ...]:
    """One column or a pair, such as `perturbed_text`; or none."""
    bare = [(prefix, f"{prefix}pair"), (prefix,)] if prefix else []
    usual = [[prefix + name for name in names] for names in (*_PAIRS, *zip(_SINGLES))]
    return next(filter(None, (_find_all(columns, names) for names in (*usual, *bare))), ())


def find_text_columns(columns: Sequence[str], options: ReadOptions) -> tuple[str, ...]:
    first = options.text_column
    if first is None:
        usual = prefixed_text_columns(columns, "")
        if options.pair_column is None or not usual:
            return usual
        first = usual[0]
    return _find_all(columns, [name for name in (first, options.pair_column) if name is not None])


def no_such_column(source: str, wanted: str, flag: str, columns: Sequence[str]) -> AdvmaskError:
    shown = ", ".join(repr(column[:40]) for column in columns[:20]) or "none"
    return AdvmaskError(f"{source} has no {wanted} column; name one with {flag} (it has {shown})")


def text_columns(source: str, columns: Sequence[str], options: ReadOptions) -> tuple[str, ...]:
    if found := find_text_columns(columns, options):
        return found
    for name, flag in (
        (options.text_column, "--text-column"),
        (options.pair_column, "--pair-column"),
    ):
        if name is not None and _find(columns, name) is None:
            raise no_such_column(source, repr(name), flag, columns)
    raise no_such_column(source, "text", "--text-column", columns)


def label_column(source: str, columns: Sequence[str], options: ReadOptions) -> str | None:
    if options.label_column is None:
        return next(filter(None, (_find(columns, name) for name in _LABELS)), None)
    if (found := _find(columns, options.label_column)) is None:
        raise no_such_column(source, repr(options.label_column), "--label-column", columns)
    return found


def text_of(row: Row, columns: tuple[str, ...]) -> Any:
    """Unchecked. A row with no second sentence is a single text."""
    first, *second = (row.cells.get(column) for column in columns)
    return (first, second[0]) if second and second[0] not in (None, "") else first
