"""Make adversarial texts that fool a classifier."""

import logging
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from ..attacks.records import AttackConfig, AttackRecord
from ..data.writer import Record, output_format, write_records
from ..texts import Text, sentences
from . import arguments

if TYPE_CHECKING:
    from ..journal import Journal
    from ..models.classifier import GatedClassifier

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_corpus(parser, labels_optional=True)
    arguments.add_writing(parser)
    arguments.add_attacking(parser, tries=None)
    arguments.add_running(parser)


def successes(
    model: "GatedClassifier", texts: list[Text], args: Namespace, journal: "Journal"
) -> Iterator[AttackRecord]:
    """Runs the attacks that the flags ask for, and ends with how each one did."""
    from ..attacks.runner import attempts

    config = arguments.settings(AttackConfig, args)
    tried, won, queries = Counter[str](), Counter[str](), Counter[str]()
    by_text = attempts(model, texts, args.attacks, config, args.tries, not args.quiet, journal)
    for outcomes in by_text:
        for name, spent, record in outcomes:
            tried[name] += 1
            queries[name] += spent
            if record:
                won[name] += 1
                yield record
    for name, count in sorted(tried.items()):
        mean = queries[name] / count
        log.info("%-16s fooled it on %d of %d, at %.0f queries each", name, won[name], count, mean)


def _flat(record: AttackRecord, labels: list[str], pairs: bool) -> Record:
    fields = asdict(record)
    for side in ("original", "perturbed"):
        fields[side], *second = sentences(fields[side])
        fields[f"{side}_label"] = labels[fields[f"{side}_label"]]
        if pairs:
            fields[f"{side}_pair"] = second[0] if second else None
    return fields


def run(args: Namespace) -> None:
    kind = output_format(args.output, args.format)
    arguments.check_output(args.output, args.data)
    arguments.settings(AttackConfig, args)
    corpus = arguments.corpus(args)

    from ..attacks.sources import rightly_classified
    from ..models.classifier import GatedClassifier

    model = GatedClassifier.from_pretrained(args.model, **arguments.model_options(args))
    pairs = any(isinstance(text, tuple) for text in corpus.texts)
    columns = list(
        _flat(AttackRecord("", "", original_label=0, perturbed_label=0), model.labels, pairs)
    )
    with arguments.resumable(args) as journal:
        texts = rightly_classified(model, corpus, not args.quiet, journal)
        found = (_flat(r, model.labels, pairs) for r in successes(model, texts, args, journal))
        write_records(args.output, kind, columns, found, {})
