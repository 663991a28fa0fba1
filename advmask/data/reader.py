"""The one way in for files, standard input and Hugging Face datasets."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import AdvmaskError
from .delimited import read_delimited
from .json_rows import read_json, read_json_lines
from .options import INPUT_FORMATS, ReadOptions
from .table import Row, Table

_FORMATS = {f".{name}": name for name in INPUT_FORMATS} | {
    "": "lines",
    ".txt": "lines",
    ".log": "lines",
    ".ndjson": "jsonl",
    ".tab": "tsv",
    ".pq": "parquet",
}
_DATASET = "hf:"


def read_table(source: str, options: ReadOptions, is_header: Callable[[list[str]], bool]) -> Table:
    """`source` is a path, `-` or hf:NAME. `is_header` finds the header under a CSV's title."""
    try:
        if source.startswith(_DATASET) or Path(source).is_dir():
            return _from_arrow(_dataset(source.removeprefix(_DATASET), options))
        return _read_file(source, options, is_header)
    except AdvmaskError:
        raise
    except UnicodeError as error:
        raise AdvmaskError(
            f"{source} is not {options.encoding.removesuffix('-sig')} text ({error}); name its "
            "encoding with --encoding, such as cp1252 or utf-16"
        ) from error
    except (OSError, ValueError, EOFError, RecursionError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise AdvmaskError(f"cannot read {source}: {reason}; check its path and format") from error


def _read_file(source: str, options: ReadOptions, is_header: Callable[[list[str]], bool]) -> Table:
    data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    name = source.lower()
    if name.endswith(".gz"):
        data, name = gzip.decompress(data), name.removesuffix(".gz")
    kind = options.input_format or _FORMATS.get(Path(name).suffix)
    if kind is None:
        raise AdvmaskError(
            f"cannot tell the format of {source}; give --input-format: {', '.join(INPUT_FORMATS)}"
        )
    if kind == "parquet":
        import pyarrow.parquet

        return _from_arrow(pyarrow.parquet.read_table(pyarrow.BufferReader(data)))
    lines = _lines(data, options.encoding)
    if kind == "lines":
        return Table(["text"], [Row({"text": line.rstrip("\r\n")}) for line in lines])
    if kind in ("json", "jsonl"):
        return read_json(lines) if kind == "json" else read_json_lines(lines)
    return read_delimited(lines, "," if kind == "csv" else "\t", is_header)


def _lines(data: bytes, encoding: str) -> list[str]:
    try:
        text = codecs.decode(data, encoding)
    except LookupError as error:
        raise AdvmaskError(f"there is no encoding {encoding!r}; try cp1252 or utf-16") from error
    return io.StringIO(text.removeprefix("\ufeff"), newline="").readlines()


def _from_arrow(arrow: Any) -> Table:
    types = dict(zip(arrow.column_names, arrow.schema.types, strict=True))
    return Table(arrow.column_names, [Row(cells) for cells in arrow.to_pylist()], types)


def _dataset(name: str, options: ReadOptions) -> Any:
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
    return found.with_format("arrow")[:]
