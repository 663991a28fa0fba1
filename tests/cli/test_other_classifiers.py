"""The commands on classifiers that the packed engine does not run, or that are multi-label."""

import json

import pytest

from tests.architectures import classifier, own_logits

MULTI_LABEL = {"problem_type": "multi_label_classification"}


@pytest.mark.parametrize(
    ("kind", "settings", "protect"),
    [("deberta-v2", {}, ()), ("llama", MULTI_LABEL, ("--protect", 1)), ("bert", {"labels": 1}, ())],
)
def test_evaluate_and_explain(advmask, reviews, kind, settings, protect):
    parts = classifier(kind, **settings)
    for part in parts:
        part.save_pretrained("model")
    words = "--model", "model", "--data", reviews, "--no-labels", *protect, "--format", "json"
    words += "--attacks", "char-swap,word-delete", "--quota", 4, "--hard-count", 4
    report = json.loads(advmask("evaluate", *words, "--rivals", "max-softmax,gradmask").out)
    assert {"repair", "max-softmax", "gradmask"} <= report["mixed"]["methods"].keys()
    assert report["mixed"]["adversarial"] > 0 and report["adaptive"]["sources"] == 4
    found = json.loads(
        advmask("explain", "--model", "model", "a dull film", "--format", "json").out
    )
    suspect = found["suspects"][0]
    assert suspect["word"] in ("a", "dull", "film")
    assert "a dull film"[suspect["start"] : suspect["end"]] == suspect["word"]
    (logits,) = own_logits(*parts, ["a dull film"])
    # Where each label is decided by itself, the least sure decision counts.
    expected = logits.abs().min().sigmoid() if settings else logits.softmax(0).max()
    assert found["confidence"] == pytest.approx(expected.item(), abs=1e-4)
