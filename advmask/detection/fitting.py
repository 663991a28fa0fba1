"""From authentic and adversarial texts to a judge, a threshold and figures on held-out data."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..errors import AdvmaskError
from ..evaluation.metrics import figures, max_softmax_score, threshold_for
from ..evaluation.splits import Example
from ..texts import Text, checked_texts, text_list
from .judge import Judge
from .probing import Probe
from .profiles import Profile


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


def fit_judge(
    profile: Profile,
    probe: Probe,
    labels: np.ndarray,
    parts: list[np.ndarray],
    false_positive_rate: float | None,
    seed: int,
) -> tuple[Judge, float, dict[str, Any]]:
    """`parts` picks the rows for training, validation and test."""
    training, validation = (torch.from_numpy(part) for part in parts[:2])
    judge = Judge.fit(profile, probe, torch.from_numpy(labels), (training, validation), seed)
    scores = {"detector": judge.score(probe), "max_softmax": max_softmax_score(probe.logits)}
    thresholds = {
        method: threshold_for(own[parts[1]], labels[parts[1]], false_positive_rate)
        for method, own in scores.items()
    }
    report: dict[str, Any] = {"max_softmax_threshold": thresholds["max_softmax"]}
    for name, rows in zip(("training", "validation", "test"), parts, strict=True):
        report[name] = {
            "authentic": int((~labels[rows]).sum()),
            "adversarial": int(labels[rows].sum()),
        }
        if name != "training" and rows.any():
            for method, own in scores.items():
                report[name][method] = figures(own[rows], labels[rows], thresholds[method])
    return judge, thresholds["detector"], report
