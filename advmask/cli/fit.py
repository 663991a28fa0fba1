"""Fit a detector for a classifier, from a file of ordinary texts."""

import logging
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..attacks.records import AttackConfig, AttackRecord
from ..data.writer import visible, write_aligned
from ..errors import AdvmaskError
from ..evaluation.names import PROFILES
from . import arguments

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
    parser.add_argument("--profile", choices=PROFILES, default="fast", help="default: fast")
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


def run(args: Namespace) -> None:
    arguments.check_output(args.output, args.data)
    if Path(args.output).is_file():
        raise AdvmaskError(f"{args.output} is a file; give --output a folder")
    config = arguments.settings(AttackConfig, args)
    corpus, given = arguments.corpus(args), arguments.given_attacks(args)

    from ..attacks.campaigns import for_training
    from ..attacks.runner import Attacker
    from ..attacks.sources import fooling, rightly_classified
    from ..detection.detector import Detector
    from ..detection.fitting import fit_judge
    from ..detection.measuring import Measurements
    from ..detection.profiles import Profile
    from ..detection.splits import split_shares
    from ..evaluation.material import Material
    from ..models.classifier import GatedClassifier

    shares, profile = (
        split_shares(args.validation_share, args.test_share),
        Profile.named(args.profile),
    )
    model = GatedClassifier.from_pretrained(args.model, **arguments.model_options(args))
    with arguments.resumable(args) as journal:
        running = not args.quiet, journal
        texts = rightly_classified(model, corpus, *running)
        own: list[AttackRecord] = []
        pushed: list[AttackRecord] = []
        if args.attacks or not args.adversarial:
            attacker, push = Attacker(model, config, *running), not profile.uses_advnet
            own, pushed = for_training(attacker, texts, args.attacks, args.tries, push)
        material = Material.of(texts, fooling(model, given, *running) + own, pushed, args.seed)
        counts = len(material.authentic), len(material.adversarial)
        log.info("Using %d authentic and %d adversarial texts.", *counts)
        split, rate = material.split(shares, args.seed), args.false_positive_rate
        fitted = fit_judge(profile, Measurements(model, *running), split, rate, args.seed)
        detector = Detector(model, *fitted)
        detector.save(args.output)
    _print_report(detector.report)
    print(f"Saved to {visible(args.output)}, with the threshold {detector.threshold:.3f}.")
