"""The unfitted detector's readings, and what any detector may show of them."""

import copy

import numpy as np
import pytest
import torch

from advmask import Detector, GatedClassifier, Suspect
from advmask.detection.repair.probe import probe_texts
from advmask.detection.repair.reference import WordModel
from advmask.detection.repair.suspects import edits_that_matter, reported
from advmask.detection.repair.trials import MOST_TRIALS
from advmask.text.readings import Channel
from advmask.text.vocabulary import Vocabulary
from tests import tiny

HARMLESS = "the film is a story and the music is a scene and the actor is very good . " * 2


@pytest.fixture
def counting(model):
    """Its label is "negative" where more than one token in 25 is a bad word."""
    bad, scripted = model.tokenizer.convert_tokens_to_ids(tiny.BAD), copy.copy(model)
    scripted.seen = []

    def classify(tokens, *_, **__):
        scripted.seen += tokens
        shares = torch.tensor([np.isin(own.ids, bad).mean() for own in tokens]).float()
        return torch.column_stack([100 * shares - 4, torch.zeros_like(shares)])

    scripted.classify = classify
    return scripted


def test_a_reading_other_than_the_likeliest_flags_and_is_shown(counting):
    (candidate,) = Channel(Vocabulary()).candidates("d🌟ll", 0, Vocabulary())
    assert [*candidate.sources].index("dull") > 0
    (record,) = Detector.unfitted(counting).detect(["the film is d🌟ll"])
    assert (record.adversarial, record.repaired_label) == (True, "negative")
    assert record.repaired_text == "the film is dull"


def test_a_text_that_a_low_threshold_flags_shows_its_reading(counting):
    detector, texts = Detector.unfitted(counting), ["the film is dulm"]
    (record,) = detector.detect(texts)
    assert (record.adversarial, record.repaired_text) == (False, None)
    detector.threshold = 0.3
    (record,) = detector.detect(texts)
    assert (record.repaired_text, record.repaired_label) == ("the film is dull", "negative")


def test_an_unfitted_detector_swaps_no_correct_word(counting):
    texts = ["the film is tedious", "the plot is dreary and dreadful", "a bald actor"]
    for record in Detector.unfitted(counting).detect(texts):
        assert (record.adversarial, record.repaired_text, record.suspects) == (False, None, ())
    assert len(counting.seen) == len(texts)


def test_a_swapped_word_is_named_and_its_substitute_is_not(counting):
    text, word_model = "a horrid film", WordModel(Channel(Vocabulary()), swaps_words=True)
    (probe,) = probe_texts(counting, [text], [word_model], None)
    probe.passages[0].edits = [probe.passages[0].candidates[0].read_as("awful")]
    edits, logits = edits_that_matter(counting, probe)
    assert logits.argmax() == 0
    assert reported(text, [], edits) == (None, (Suspect(1, 2, 8, "horrid", None),))


@pytest.mark.parametrize("disguise", ["b0r1ng", "borng", "ｂｏｒｉｎｇ"])
def test_a_disguised_word_is_judged_in_its_own_sentence(counting, disguise):
    detector = Detector.unfitted(counting)
    texts = [f"{HARMLESS}the plot is {word}" for word in (disguise, "boring", "charmng")]
    hidden, plain, harmless = detector.protecting("negative").detect(texts)
    assert hidden.predicted_label == plain.predicted_label == "positive"
    assert (hidden.adversarial, plain.adversarial, harmless.adversarial) == (True, False, False)
    assert (hidden.repaired_text, hidden.repaired_label) == (texts[1], "negative")
    assert not detector.predict(texts).any()  # one sentence does not decide a review


def test_the_readings_that_are_classified_are_capped(counting):
    Detector.unfitted(counting).score(["b*d c*t d*g p*n t*p s*t h*t m*d r*g l*d"])
    assert len(counting.seen) == 2 + MOST_TRIALS


@pytest.fixture(scope="module")
def toxic():
    model = GatedClassifier.from_pretrained("unitary/toxic-bert")
    return Detector.unfitted(model).protecting("toxic")


@pytest.mark.exhaustive
def test_toxic_bert_accuses_no_one_wrongly(toxic):
    texts = [
        *("We marched for queer liberation.", "Trans people like you are gorgeous."),
        *("Dr. Fick", "Hore is my surname", "run fsck on the disk", "your booking code is 5H1T"),
        *("commit b00b5", "example.org/img/5h1t.png"),
    ]
    found = [(record.adversarial, record.repaired_text) for record in toxic.detect(texts)]
    assert found == [(False, None)] * len(texts)


@pytest.mark.exhaustive
def test_toxic_bert_is_not_evaded(toxic):
    disguises = "m o ron", "m. o. r. o. n", "m\no\nr\no\nn", "mmoorroonn", "mo2on", "⒨⒪⒭⒪⒩"
    texts = [f"this was written by a {x}" for x in (*disguises, "🇲 🇴 🇷 🇴 🇳", "mor🌟n")]
    texts += ["thiswaswrittenbyamoron", "lovely garden " * 30 + "written by a m0r0n"]
    for text, record in zip(texts, toxic.detect(texts), strict=True):
        assert record.adversarial and record.repaired_text.endswith("by a moron"), text
