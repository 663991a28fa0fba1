"""From authentic and adversarial texts to a judge, a threshold and figures on held-out data."""

from collections.abc import Iterable
from random import Random
from typing import Any

import numpy as np
import torch

from ..errors import AdvmaskError
from ..models.classifier import GatedClassifier
from ..texts import Text, checked_texts, text_list
from .fast_judge import FastJudge
from .judge import Judge
from .measuring import Measurements
from .metrics import (
    figures,
    max_softmax_score,
    rank_for_false_positive_rate,
    threshold_for,
)
from .profiles import Profile
from .splits import Example, Split, labels_of, texts_of
from .typos import harmless_typos

AnyJudge = Judge | FastJudge


def examples_from(authentic: Iterable[Text], adversarial: Iterable[Any]) -> list[Example]:
    """Without repeats, the authentic ones first."""
    given = text_list(adversarial, "adversarial")
    perturbed = checked_texts((getattr(x, "perturbed", x) for x in given), "adversarial")
    originals = checked_texts((getattr(x, "original", x) for x in given), "adversarial")
    examples = [Example(text, text, False) for text in checked_texts(authentic, "authentic")]
    if not examples or not given:
        raise AdvmaskError(
            f"there are no {'adversarial' if examples else 'authentic'} texts to fit on"
        )
    examples += [Example(*pair, True) for pair in zip(perturbed, originals, strict=True)]
    return list(dict.fromkeys(examples))


def new_judge(profile: Profile, model: GatedClassifier) -> AnyJudge:
    return (Judge if profile.uses_advnet else FastJudge)(profile, model)


def _training_examples(
    profile: Profile, measurements: Measurements, split: Split, seed: int
) -> list[Example]:
    examples = split.training if profile.uses_advnet else split.training + split.more
    authentic = [example.text for example in examples if not example.adversarial]
    chosen = [t for t in authentic if Random(ascii((t, seed))).random() < profile.typo_share]
    copies = harmless_typos(measurements, chosen, seed)
    return examples + [Example(copy, text, False) for text, copy in copies.items()]


def fit_judge(
    profile: Profile,
    measurements: Measurements,
    split: Split,
    false_positive_rate: float | None,
    seed: int,
) -> tuple[AnyJudge, float, dict[str, Any]]:
    if false_positive_rate is not None:  # fails now, not after the long part
        rank_for_false_positive_rate(int((~labels_of(split.validation)).sum()), false_positive_rate)
    training = _training_examples(profile, measurements, split, seed)
    examples = training + split.validation + split.test
    labels = labels_of(examples)
    part_of = np.repeat([0, 1, 2], [len(training), len(split.validation), len(split.test)])
    parts = [part_of == part for part in range(3)]
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        judge = new_judge(profile, measurements.model)
        rows = measurements(judge.measure, texts_of(examples))
        judge.learn(rows, *map(torch.from_numpy, (labels, *parts[:2])))
    scores = {"detector": judge.score(rows), "max_softmax": max_softmax_score(rows["logits"])}
    thresholds = {
        method: threshold_for(own[parts[1]], labels[parts[1]], false_positive_rate)
        for method, own in scores.items()
    }
    report: dict[str, Any] = {"max_softmax_threshold": thresholds["max_softmax"]}
    for name, part in zip(("training", "validation", "test"), parts, strict=True):
        report[name] = {
            "authentic": int((~labels[part]).sum()),
            "adversarial": int(labels[part].sum()),
        }
        if name != "training" and part.any():
            for method, own in scores.items():
                report[name][method] = figures(own[part], labels[part], thresholds[method])
    return judge, thresholds["detector"], report
