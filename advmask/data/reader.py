"""The one way in for files, standard input and Hugging Face datasets.

Text files are read twice. The first pass counts the rows, finds every column and meets a wrong
encoding, all before the long work starts.
"""

import contextlib
import dataclasses
import gzip
import io
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import AdvmaskError
from .delimited import read_delimited
from .json_rows import holds_json_lines, read_json, read_json_lines
from .lines import Line, LongLine, lines_of, too_long
from .options import INPUT_FORMATS, ReadOptions
from .table import Row, RowStream, Table

IsHeader = Callable[[list[str]], bool]
_FORMATS = {f".{name}": name for name in INPUT_FORMATS} | {
    "": "lines",
    ".txt": "lines",
    ".log": "lines",
    ".ndjson": "jsonl",
    ".tab": "tsv",
    ".pq": "parquet",
}
_DATASET = "hf:"
_ARROW_BATCH = 64  # rows


@contextlib.contextmanager
def open_rows(source: str, options: ReadOptions, is_header: IsHeader) -> Iterator[RowStream]:
    """`source` is a path, `-` or hf:NAME. `is_header` finds the header under a CSV's title."""

    def explained(rows: Iterator[Row]) -> Iterator[Row]:
        with explaining_failure(source, options):
            yield from rows

    with contextlib.ExitStack() as opened:
        with explaining_failure(source, options):
            if source.startswith(_DATASET) or Path(source).is_dir():
                stream = _dataset(source.removeprefix(_DATASET), options)
            else:
                stream = _file(source, options, is_header, opened)
        yield dataclasses.replace(stream, rows=explained(stream.rows))


def read_table(source: str, options: ReadOptions, is_header: IsHeader) -> Table:
    with open_rows(source, options, is_header) as stream:
        return Table(stream.columns, list(stream.rows), stream.arrow_types)


@contextlib.contextmanager
def explaining_failure(source: str, options: ReadOptions) -> Iterator[None]:
    try:
        yield
    except AdvmaskError:
        raise
    except UnicodeError as error:
        where = str(error)
        if isinstance(error, UnicodeDecodeError):  # whose position counts from a buffer's start
            where = f"{error.reason} in {error.object[max(0, error.start - 20) : error.end]!r}"
        raise AdvmaskError(
            f"{source} is not {options.encoding.removesuffix('-sig')} text ({where}); name its "
            "encoding with --encoding, such as cp1252 or utf-16"
        ) from error
    except MemoryError as error:
        raise AdvmaskError(f"cannot read {source}: a part of it does not fit in memory") from error
    except (OSError, ValueError, EOFError, RecursionError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise AdvmaskError(f"cannot read {source}: {reason}; check its path and format") from error


def _file(
    source: str, options: ReadOptions, is_header: IsHeader, opened: contextlib.ExitStack
) -> RowStream:
    data: Any = sys.stdin.buffer
    if source != "-":
        data = opened.enter_context(Path(source).open("rb"))  # noqa: SIM115
    name, is_pipe = source.lower(), source == "-" or not data.seekable()
    if zipped := name.endswith(".gz"):
        data = opened.enter_context(gzip.GzipFile(fileobj=data))
    kind = options.input_format or _FORMATS.get(Path(name.removesuffix(".gz")).suffix)
    if kind is None:
        raise AdvmaskError(
            f"cannot tell the format of {source}; give --input-format: {', '.join(INPUT_FORMATS)}"
        )
    if (is_pipe and kind != "lines") or (zipped and kind == "parquet"):
        copy = opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(data, copy)
        data = copy
    if kind == "parquet":
        return _parquet(data)
    try:
        text = io.TextIOWrapper(data, options.encoding, newline="")
    except LookupError as error:
        raise AdvmaskError(
            f"there is no encoding {options.encoding!r}; try cp1252 or utf-16"
        ) from error
    opened.callback(text.detach)  # or it would close standard input

    def lines() -> Iterator[Line]:
        text.seek(0)
        return lines_of(text)

    if kind == "lines":
        count = None if is_pipe else sum(1 for _ in lines())
        return RowStream(["text"], _plain_rows(lines_of(text) if is_pipe else lines()), count)
    if kind in ("csv", "tsv"):
        return read_delimited(lines, "," if kind == "csv" else "\t", is_header)
    if kind == "jsonl" or holds_json_lines(lines):
        return read_json_lines(lines)
    text.seek(0)
    return read_json(text)


def _plain_rows(lines: Iterator[Line]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if isinstance(line, LongLine):
            yield Row({"text": None}, f"line {number} {too_long(line.length)}")
        else:
            yield Row({"text": line.rstrip("\r\n")})


def _from_arrow(schema: Any, batches: Iterable[Any], count: int) -> RowStream:
    rows = (Row(cells) for batch in batches for cells in batch.to_pylist())
    return RowStream(schema.names, rows, count, dict(zip(schema.names, schema.types, strict=True)))


def _parquet(data: Any) -> RowStream:
    import pyarrow.parquet

    # Page by page: by default Arrow reads whole row groups, and a file often has just one.
    file = pyarrow.parquet.ParquetFile(data, buffer_size=2**16, pre_buffer=False)
    batches = file.iter_batches(_ARROW_BATCH, use_threads=False)
    return _from_arrow(file.schema_arrow, batches, file.metadata.num_rows)


def _dataset(name: str, options: ReadOptions) -> RowStream:
    try:
        import datasets
    except ImportError as error:
        raise AdvmaskError(
            f"reading {name} as a Hugging Face dataset needs `pip install datasets`"
        ) from error
    saved = any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json"))
    found = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, options.subset)
    if isinstance(found, datasets.DatasetDict):
        split = options.split or (next(iter(found)) if len(found) == 1 else None)
        if split not in found:
            raise AdvmaskError(f"choose a split of {name} with --split: {', '.join(found)}")
        found = found[split]
    batches = found.with_format("arrow").iter(_ARROW_BATCH)
    return _from_arrow(found.data.schema, batches, len(found))
