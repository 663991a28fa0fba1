"""Records to Parquet, a row group at a time."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

_GROUP_ROWS = 4096
_GROUP_BYTES = 2**24
_MISFIT = pyarrow.ArrowException, UnicodeError, OverflowError


def _common_type(so_far: Any, values: list[Any]) -> Any:
    both = [pyarrow.schema({"x": kind}) for kind in (so_far, pyarrow.array(values).type)]
    return pyarrow.unify_schemas(both, promote_options="permissive").types[0]


def write_parquet(
    path: Path,
    columns: list[str],
    records: Iterable[dict[str, Any]],
    known_types: dict[str, Any],
    as_string: Callable[[Any], str],
) -> None:
    """A column that no one type fits, such as mixed JSON, is written as strings. The last record
    can decide that, so all of them wait in a nameless file of our own."""
    with tempfile.TemporaryFile(dir=path.parent) as waiting:
        for record in records:
            pickle.dump([record.get(name) for name in columns], waiting)
        end = waiting.tell()

        def groups() -> Iterator[dict[str, list[Any]]]:
            waiting.seek(0)
            while (start := waiting.tell()) < end:
                rows: list[list[Any]] = []
                while len(rows) < _GROUP_ROWS and waiting.tell() < min(end, start + _GROUP_BYTES):
                    rows.append(pickle.load(waiting))
                yield dict(zip(columns, map(list, zip(*rows, strict=True)), strict=True))

        types = _fitting_types(columns, groups, known_types)
        schema = pyarrow.schema({name: types.get(name, "string") for name in columns})
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for group in groups():
                for name in group.keys() - types.keys():
                    group[name] = [None if x is None else as_string(x) for x in group[name]]
                writer.write_table(pyarrow.table(group, schema))


def _fitting_types(
    columns: list[str], groups: Callable[[], Iterator[dict[str, list[Any]]]], known: dict[str, Any]
) -> dict[str, Any]:
    """Of the columns that have one."""
    types = {name: known.get(name, pyarrow.null()) for name in columns}
    for settled in (False, True):  # a type that a later group widened must still fit the earlier
        for group in groups():
            for name in list(types):
                try:
                    if settled:
                        pyarrow.array(group[name], types[name])
                    elif name not in known:
                        types[name] = _common_type(types[name], group[name])
                except _MISFIT:
                    del types[name]
    return {name: kind for name, kind in types.items() if "struct<>" not in str(kind)}
