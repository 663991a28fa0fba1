"""Fit a detector for a classifier, from a file of ordinary texts."""

import dataclasses
import logging
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from random import Random
from typing import Any

from ..attacks.logs import read_adversarial
from ..attacks.records import AttackConfig, AttackRecord
from ..data.options import ReadOptions
from ..data.writer import visible, write_aligned
from ..errors import AdvmaskError
from . import arguments
from .attack import successes

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_corpus(parser, labels_optional=True)
    parser.add_argument("--output", required=True, metavar="FOLDER")
    parser.add_argument(
        "--adversarial",
        action="append",
        metavar="FILE",
        help="your own adversarial texts or attack logs, used in place of attacks unless --attacks "
        "is given too; may be repeated",
    )
    parser.add_argument("--profile", choices=("paper", "thesis"), default="paper")
    parser.add_argument("--validation-share", type=float, default=0.15, metavar="SHARE")
    parser.add_argument("--test-share", type=float, default=0.2, metavar="SHARE")
    parser.add_argument(
        "--false-positive-rate", type=float, metavar="RATE", help="default: best balanced accuracy"
    )
    arguments.add_attacking(parser, tries=2)
    arguments.add_running(parser)


def _print_report(report: dict[str, Any]) -> None:
    part = "test" if "detector" in report["test"] else "validation"
    figures = report[part]
    print("{authentic} authentic and {adversarial} adversarial {} texts:".format(part, **figures))
    rows = [{"": name.replace("_", "-"), **figures[name]} for name in ("detector", "max_softmax")]
    write_aligned(sys.stdout, list(rows[0]), rows)
    if part == "validation":
        print("These texts also chose the threshold and the epoch, so the figures flatter.")


def _given_attacks(args: Namespace) -> list[AttackRecord]:
    options = dataclasses.replace(arguments.settings(ReadOptions, args), input_format=None)
    return [record for path in args.adversarial or [] for record in read_adversarial(path, options)]


def run(args: Namespace) -> None:
    arguments.check_output(args.output, args.data)
    if Path(args.output).is_file():
        raise AdvmaskError(f"{args.output} is a file; give --output a folder")
    arguments.settings(AttackConfig, args)
    corpus, given = arguments.corpus(args), _given_attacks(args)

    from ..attacks.sources import fooling, rightly_classified
    from ..detection.detector import Detector
    from ..evaluation.splits import split_shares
    from ..models.classifier import GatedClassifier

    split_shares(args.validation_share, args.test_share)
    model = GatedClassifier.from_pretrained(args.model, **arguments.model_options(args))
    with arguments.resumable(args) as journal:
        texts = rightly_classified(model, corpus, not args.quiet, journal)
        adversarial = fooling(model, given, not args.quiet, journal)
        if args.attacks or not args.adversarial:
            adversarial += successes(model, texts, args, journal)
        if not adversarial:
            raise AdvmaskError(
                "no adversarial text fools the model; give more texts or other attacks"
            )
        authentic = Random(args.seed).sample(texts, min(len(texts), len(adversarial)))
        log.info("Using %d authentic and %d adversarial texts.", len(authentic), len(adversarial))
        detector = Detector.fit(
            model,
            authentic,
            adversarial,
            args.profile,
            validation_share=args.validation_share,
            test_share=args.test_share,
            false_positive_rate=args.false_positive_rate,
            seed=args.seed,
            progress=not args.quiet,
            work=journal.folder,
        )
        detector.save(args.output)
    _print_report(detector.report)
    print(f"Saved to {visible(args.output)}, with the threshold {detector.threshold:.3f}.")
