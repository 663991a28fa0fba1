"""Which texts count, as in the papers: authentic ones that the classifier gets right, and
adversarial ones that fool it."""

import logging

from ..data.corpus import Corpus, class_numbers
from ..errors import AdvmaskError
from ..journal import Journal
from ..models.classifier import GatedClassifier
from ..texts import Text
from .records import AttackRecord

log = logging.getLogger(__name__)
_NEAR_CHANCE = 0.1


def predictions(
    model: GatedClassifier, texts: list[Text], progress: bool, journal: Journal
) -> list[int]:
    def classify(chunk: list[Text]) -> list[int]:
        return model.logits(chunk).argmax(1).tolist()

    settings, size = ("classify", model._identity), max(64, model.token_budget // 4)
    return list(
        journal.by_text(settings, texts, size, classify, "classifying" if progress else None)
    )


def right_and_wrong(
    model: GatedClassifier, corpus: Corpus, progress: bool, journal: Journal
) -> tuple[list[Text], list[Text]]:
    """The texts that the classifier gets right, and the others, without repeats. With no labels,
    all count as right."""
    texts, wrong = corpus.texts, []
    if corpus.labels is not None:
        numbers = class_numbers(corpus.labels, model.labels)
        known = [pair for pair in zip(texts, numbers, strict=True) if pair[1] is not None]
        predicted = predictions(model, [text for text, _ in known], progress, journal)
        texts = [text for (text, n), guess in zip(known, predicted, strict=True) if n == guess]
        wrong = [text for (text, n), guess in zip(known, predicted, strict=True) if n != guess]
        accuracy = len(texts) / len(known)
        log.info(
            "The classifier gets %d of %d texts right; only those are used.", len(texts), len(known)
        )
        if accuracy < 1 / len(model.labels) + _NEAR_CHANCE:
            log.warning(
                "Its accuracy of %.0f%% is near or under chance. Are the labels in its order (%s)?",
                100 * accuracy,
                ", ".join(model.labels),
            )
        if not texts:
            raise AdvmaskError(
                "the classifier gets no text right; fix the labels or pass --no-labels"
            )
    distinct = list(dict.fromkeys(texts))
    if len(distinct) < len(texts):
        log.info("Repeated texts used once: %d.", len(texts) - len(distinct))
    return distinct, list(dict.fromkeys(wrong))


def rightly_classified(
    model: GatedClassifier, corpus: Corpus, progress: bool, journal: Journal
) -> list[Text]:
    return right_and_wrong(model, corpus, progress, journal)[0]


def fooling(
    model: GatedClassifier, records: list[AttackRecord], progress: bool, journal: Journal
) -> list[AttackRecord]:
    """Drops the records whose two texts get the same class. One with no original is trusted."""
    checkable = [record for record in records if record.original != record.perturbed]
    texts = list(dict.fromkeys(text for r in checkable for text in (r.original, r.perturbed)))
    label = dict(zip(texts, predictions(model, texts, progress, journal), strict=True))
    kept = [
        r for r in records if r.original == r.perturbed or label[r.original] != label[r.perturbed]
    ]
    if len(kept) < len(records):
        log.info(
            "Adversarial texts left out for not fooling the model: %d.", len(records) - len(kept)
        )
    return kept
