"""Thresholds and figures. A text is flagged when its score is above the threshold."""

import math

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve
from torch import Tensor

from ..errors import AdvmaskError


def max_softmax_score(logits: Tensor) -> np.ndarray:
    """The baseline: the less confident the classifier, the more suspect the text."""
    return 1 - logits.double().softmax(1).amax(1).cpu().numpy()


def best_threshold(scores: np.ndarray, adversarial: np.ndarray) -> float:
    """The one with the highest balanced accuracy, halfway between two scores."""
    false_alarms, caught, lowest_flagged = roc_curve(adversarial, scores, drop_intermediate=False)
    best = int((caught - false_alarms)[1:].argmax()) + 1
    return float(lowest_flagged[best : best + 2].mean())


def rank_for_false_positive_rate(count: int, rate: float) -> int:
    """Which of `count` sorted authentic scores a fresh one exceeds with chance at most `rate`."""
    if not 0 < rate < 1:
        raise AdvmaskError(f"false_positive_rate must be between 0 and 1, not {rate}")
    rank = math.ceil(round((count + 1) * (1 - rate), 9)) - 1
    if rank >= count:
        raise AdvmaskError(
            f"a false-positive rate of {rate} takes at least {math.ceil(round(1 / rate, 9)) - 1} "
            f"authentic texts to calibrate on, but there are {count}"
        )
    return rank


def threshold_for(scores: np.ndarray, adversarial: np.ndarray, rate: float | None) -> float:
    if rate is None:
        return best_threshold(scores, adversarial)
    authentic = np.sort(scores[~adversarial])
    return float(authentic[rank_for_false_positive_rate(len(authentic), rate)])


def figures(scores: np.ndarray, adversarial: np.ndarray, threshold: float) -> dict[str, float]:
    """Accuracy is balanced: both kinds of text weigh the same."""
    flagged = scores > threshold
    caught, false_alarms = float(flagged[adversarial].mean()), float(flagged[~adversarial].mean())
    return {
        "accuracy": (caught + 1 - false_alarms) / 2,
        "auroc": float(roc_auc_score(adversarial, scores)),
        "caught": caught,
        "false_alarms": false_alarms,
    }
