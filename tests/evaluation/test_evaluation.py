import numpy as np
import pytest

from advmask.evaluation.metrics import best_threshold, figures
from advmask.evaluation.splits import Example, split_by_source


@pytest.mark.parametrize("seed", range(3))
def test_a_source_stays_on_one_side(seed):
    examples, family = [], []
    for n in range(100):
        variants = [Example(f"text {n} v{i}", f"Text  {n} ", True) for i in range(n % 4)]
        variants += [Example(f"again {n}", f"text {n} v0", True)] * (n % 4 == 3)
        examples += [Example(f"text {n}", f"text {n}", False), *variants]
        family += [n] * (1 + len(variants))
    parts = split_by_source(examples, [0.7, 0.1, 0.2], seed)
    assert (np.sum(parts, 0) == 1).all()
    assert sum(len(set(np.array(family)[part])) for part in parts) == 100
    assert [part.mean() for part in parts] == pytest.approx([0.7, 0.1, 0.2], abs=0.03)
    assert not split_by_source(examples, [0.8, 0.2, 0], seed)[2].any()


def test_threshold_and_figures():
    scores = np.array([0.1, 0.2, 0.3, 0.7, 0.5, 0.9])
    adversarial = np.array([False, False, False, False, True, True])
    assert best_threshold(scores, adversarial) == pytest.approx(0.4)
    expected = {"accuracy": 0.875, "auroc": 0.875, "caught": 1, "false_alarms": 0.25}
    assert figures(scores, adversarial, 0.4) == expected
