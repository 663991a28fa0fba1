"""Detectors saved by earlier releases must keep opening and scoring as they did.

Never regenerate these files: a new format gets a new folder beside them.
"""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from advmask import Detector, GatedClassifier
from tests import tiny

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.mark.parametrize(
    ("profile", "scores", "threshold"),
    [("paper", [0.2264, 0.6699], 0.2872), ("thesis", [0.302, 0.4889], 0.4981)],
)
def test_format_1(profile, scores, threshold):
    stock, tokenizer = tiny.stock(width=8, labels=2)
    stock.load_state_dict(load_file(FORMAT_1 / "classifier.safetensors"))
    detector = Detector.load(FORMAT_1 / profile, GatedClassifier(stock, tokenizer))
    found = detector.score(["a good film", "the plot is dul and very col"])
    assert [*found, detector.threshold] == pytest.approx([*scores, threshold], abs=1e-3)
