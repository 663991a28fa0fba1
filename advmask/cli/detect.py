"""Score texts with a detector."""

import contextlib
import dataclasses
import logging
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..data.corpus import read_texts
from ..data.options import ReadOptions
from ..data.table import Row, Table
from ..data.writer import Record, output_format, write_records
from ..errors import AdvmaskError
from . import arguments

log = logging.getLogger(__name__)
_FIELDS = {
    "row": "int64",
    "predicted_label": "string",
    "confidence": "double",
    "score": "double",
    "adversarial": "bool",
    "truncated": "bool",
    "odd_characters": "string",
    "error": "string",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="default: lines of standard input")
    parser.add_argument("--input", "--data", metavar="FILE", help=arguments.SOURCE_HELP)
    parser.add_argument("--detector", metavar="FOLDER", help="default: the bundled one, for SST-2")
    parser.add_argument("--model", help="the detector's classifier, if it has moved")
    arguments.add_writing(parser)
    arguments.add_reading(parser)
    arguments.add_running(parser)


def _input(args: Namespace) -> tuple[Table, list[Any]]:
    if args.texts and args.input:
        raise AdvmaskError("give texts or --input, not both")
    if args.texts:
        return Table(["text"], [Row({"text": text}) for text in args.texts]), args.texts
    if not args.input and sys.stdin.isatty():
        raise AdvmaskError('give a text, as in `advmask detect "a fine film"`, or --input FILE')
    return read_texts(args.input or "-", arguments.settings(ReadOptions, args))


def _our_names(theirs: list[str]) -> dict[str, str]:
    names, taken = {}, {column.casefold() for column in theirs}
    for field in _FIELDS:
        name = field
        while name in taken:
            name = f"advmask_{name}"
        if name != field:
            log.warning("The input has its own %r column, so ours is %r.", field, name)
        names[field] = name
    return names


def run(args: Namespace) -> None:
    kind = output_format(args.output, args.format)
    arguments.check_output(args.output, args.input)
    table, texts = _input(args)

    from ..detection.detector import Detector
    from ..journal import Journal

    detector = Detector.load(args.detector, args.model, **arguments.model_options(args))
    names, counts = _our_names(table.columns), Counter[str]()
    texts = [None if row.error else text for row, text in zip(table.rows, texts, strict=True)]

    def records(journal: Journal) -> Iterator[Record]:
        found = detector._detections(texts, not (args.quiet or args.texts), journal)
        for number, (row, detection) in enumerate(zip(table.rows, found, strict=True)):
            ours = {"row": number, **dataclasses.asdict(detection)}
            ours["error"] = row.error or detection.error
            counts.update(field for field in ("adversarial", "truncated", "error") if ours[field])
            yield {names[field]: value for field, value in ours.items()} | row.cells

    types = table.arrow_types | {names[field]: arrow for field, arrow in _FIELDS.items()}
    with contextlib.nullcontext(Journal()) if args.texts else arguments.resumable(args) as journal:
        write_records(args.output, kind, [*names.values(), *table.columns], records(journal), types)
    if not args.texts:
        summary = ", ".join(
            f"{field}: {counts[field]}" for field in ("adversarial", "truncated", "error")
        )
        log.info("Rows: %d (%s).", len(texts), summary)
