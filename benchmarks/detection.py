"""Accuracy and AUROC of detectors and of max-softmax on a labelled file that none was fitted on.

The first `--sources` shuffled rows are attacked, and the first `--count` successes kept. As many
authentic texts come from the other rows. Thresholds are those that validation data gave.
"""

import argparse
import json
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from advmask import Detector, attack
from advmask.attacks.sources import rightly_classified
from advmask.data.corpus import read_corpus
from advmask.data.options import ReadOptions
from advmask.detection.probing import probe_resumably
from advmask.evaluation.metrics import figures, max_softmax_score
from advmask.journal import Journal

_ATTACKS = [
    "char-substitute",
    "char-delete",
    "char-insert",
    "char-swap",
    "word-delete",
    "word-swap",
]


def _with_intervals(scores: np.ndarray, kinds: np.ndarray, threshold: float) -> dict[str, Any]:
    adversarial, draw = kinds != "", np.random.default_rng(0)
    resamples = draw.integers(len(scores), size=(1000, len(scores)))
    drawn = [figures(scores[rows], adversarial[rows], threshold) for rows in resamples]
    result: dict[str, Any] = figures(scores, adversarial, threshold)
    for name in ("accuracy", "auroc"):
        result[f"{name}_95"] = np.quantile([each[name] for each in drawn], [0.025, 0.975]).tolist()
    for kind in _ATTACKS:
        rows = (kinds == kind) | ~adversarial
        result[f"auroc {kind}"] = figures(scores[rows], adversarial[rows], threshold)["auroc"]
    return {name: np.round(value, 3).tolist() for name, value in result.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("detectors", nargs="+", type=Path, help="folders, for one classifier")
    parser.add_argument("--sources", type=int, default=660)
    parser.add_argument("--count", type=int, default=320)
    parser.add_argument("--work", default="work/sst2")
    args = parser.parse_args()
    model, journal = Detector.load(args.detectors[0]).model, Journal(args.work)
    corpus = read_corpus(args.data, ReadOptions())
    order = list(range(len(corpus.texts)))
    Random(0).shuffle(order)

    def right(rows: list[int]) -> list[Any]:
        labels = corpus.labels and [corpus.labels[row] for row in rows]
        part = corpus._replace(texts=[corpus.texts[row] for row in rows], labels=labels)
        return rightly_classified(model, part, True, journal)

    sources = right(order[: args.sources])
    records = attack(model, sources, _ATTACKS, tries=2, progress=True, work=args.work)
    successes, records = len(records), records[: args.count]
    authentic = right(order[args.sources :][: successes * 5 // 4])[: len(records)]
    texts = authentic + [record.perturbed for record in records]
    kinds = np.array([""] * len(authentic) + [record.attack for record in records])
    results: dict[str, Any] = {
        "authentic": len(authentic),
        "sources": len(sources),
        "successes": successes,
        "adversarial": {kind: int((kinds == kind).sum()) for kind in _ATTACKS},
    }
    for folder in args.detectors:
        detector = Detector.load(folder, model)
        probed = probe_resumably(model, texts, detector.profile.masks, True, journal)
        scores = detector._judge.score(probed)
        results[detector.profile.name] = _with_intervals(scores, kinds, detector.threshold)
    doubts = max_softmax_score(probed.logits)
    results["max-softmax"] = _with_intervals(
        doubts, kinds, detector.report["max_softmax_threshold"]
    )
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
