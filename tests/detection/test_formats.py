"""Detectors saved by earlier releases must keep opening and scoring as they did.

Never regenerate these files: a new format gets a new folder beside them.
"""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from advmask import Detector, GatedClassifier
from tests import tiny

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("folder", "scores", "threshold"),
    [
        ("format_1/paper", [0.2264, 0.6699], 0.2872),
        ("format_1/thesis", [0.302, 0.4889], 0.4981),
        ("format_2/fast", [0.0074, 0.8654], 0.5039),
    ],
)
def test_saved_detectors(folder, scores, threshold):
    stock, tokenizer = tiny.stock(width=8, labels=2)
    stock.load_state_dict(load_file(HERE / "format_1" / "classifier.safetensors"))
    detector = Detector.load(HERE / folder, GatedClassifier(stock, tokenizer))
    found = detector.score(["a good film", "the plot is dul and very col"])
    assert [*found, detector.threshold] == pytest.approx([*scores, threshold], abs=1e-3)
