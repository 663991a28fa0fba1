"""How to read a file. Free of heavy imports, for the command line's help."""

from dataclasses import dataclass

INPUT_FORMATS = ("csv", "tsv", "json", "jsonl", "parquet", "lines")
OUTPUT_FORMATS = ("jsonl", "csv", "parquet", "table")


@dataclass(frozen=True)
class ReadOptions:
    input_format: str | None = None  # by default from the file's name
    encoding: str = "utf-8-sig"
    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    subset: str | None = None  # of a Hugging Face dataset
    split: str | None = None
