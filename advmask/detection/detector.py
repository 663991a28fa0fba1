"""The public detector."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ..data.characters import odd_characters
from ..errors import AdvmaskError
from ..evaluation.metrics import rank_for_false_positive_rate
from ..evaluation.splits import split_by_source, split_shares
from ..journal import Journal
from ..models.classifier import GatedClassifier
from ..texts import Text, checked_texts, problem_with, text_list
from . import storage
from .fitting import examples_from, fit_judge
from .judge import Judge
from .probing import chunk_size, probe, probe_resumably
from .profiles import Profile

log = logging.getLogger(__name__)
BUNDLED = Path(__file__).parents[1] / "bundled" / "distilbert-sst2"
Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Detection:
    """One text's result. With an `error`, the fields before it are None."""

    predicted_label: str | None = None
    confidence: float | None = None
    score: float | None = None  # 0 to 1; higher is more suspect
    adversarial: bool | None = None
    truncated: bool | None = None  # the model saw only part of the text
    odd_characters: str | None = None  # hidden and look-alike ones, if any
    error: str | None = None


class Detector:
    """Made by `fit` or `load`. A text is adversarial when its score is above `threshold`.

    `report` holds the sizes of the splits and the figures measured when it was fitted.
    """

    def __init__(
        self, model: GatedClassifier, judge: Judge, threshold: float, report: dict[str, Any]
    ) -> None:
        self.model, self.threshold, self.report = model, threshold, report
        self.profile = judge.profile
        self._judge = judge

    @classmethod
    def fit(
        cls,
        model: GatedClassifier,
        authentic: Iterable[Text],
        adversarial: Iterable[Any],
        profile: str | Profile = "paper",
        *,
        validation_share: float = 0.15,
        test_share: float = 0.2,
        false_positive_rate: float | None = None,
        seed: int = 0,
        progress: bool = False,
        work: Folder | None = None,
    ) -> "Detector":
        """
        Args:
            adversarial: texts, or records with `.original` and `.perturbed`. Records keep a source
                and its variants on one side of every split.
            false_positive_rate: what the threshold allows on validation data. By default it is
                set for the best balanced accuracy there.
            work: a folder for finished work, from which a stopped run goes on.
        """
        profile = profile if isinstance(profile, Profile) else Profile.named(profile)
        shares = split_shares(validation_share, test_share)
        examples = examples_from(authentic, adversarial)
        labels = np.array([example.adversarial for example in examples])
        parts = split_by_source(examples, shares, seed)
        if false_positive_rate is not None:  # fails now, not after the long part
            rank_for_false_positive_rate(int((~labels[parts[1]]).sum()), false_positive_rate)
        texts = [example.text for example in examples]
        probed = probe_resumably(model, texts, profile.masks, progress, Journal(work))
        return cls(model, *fit_judge(profile, probed, labels, parts, false_positive_rate, seed))

    def score(self, texts: Iterable[Text], *, progress: bool = False) -> np.ndarray:
        """From 0 to 1; higher is more suspect."""
        records = self.detect(checked_texts(texts), progress=progress)
        for index, record in enumerate(records):
            if record.error:
                raise AdvmaskError(f"texts[{index}]: {record.error}")
        return np.array([record.score for record in records], float)

    def predict(self, texts: Iterable[Text], *, progress: bool = False) -> np.ndarray:
        """True where adversarial."""
        return self.score(texts, progress=progress) > self.threshold

    def detect(self, texts: Iterable[Any], *, progress: bool = False) -> list[Detection]:
        """A full record for each text. A bad one gets an `error`, and the rest go on."""
        return list(self._detections(text_list(texts), progress, Journal()))

    def _detections(
        self, texts: list[Any], progress: bool, journal: Journal
    ) -> Iterator[Detection]:
        """A chunk at a time, so that memory does not grow with the input."""
        weights = hashlib.sha256(safetensors.torch.save(self._judge.state_dict())).hexdigest()
        settings = "detect", self.model._identity, self.profile, weights, self.threshold
        size, title = chunk_size(self.model), "detecting" if progress else None
        for fields in journal.by_text(settings, texts, size, self._detect_chunk, title):
            yield Detection(*fields)

    def _detect_chunk(self, texts: list[Any]) -> list[tuple[Any, ...]]:
        records = [Detection(error=problem_with(text)) for text in texts]
        if good := [index for index, record in enumerate(records) if not record.error]:
            probed = probe(self.model, [texts[index] for index in good], self.profile.masks)
            results = probed.logits, self._judge.score(probed).tolist(), probed.truncated.tolist()
            for index, *result in zip(good, *results, strict=True):
                records[index] = self._record(texts[index], *result)
        return [astuple(record) for record in records]

    def _record(self, text: Text, logits: torch.Tensor, score: float, truncated: bool) -> Detection:
        if np.isnan(score):
            return Detection(error="the classifier's output is not finite")
        label, confidence = self.model.labels[int(logits.argmax())], float(logits.softmax(0).max())
        verdict = bool(score > self.threshold)
        return Detection(label, confidence, score, verdict, truncated, odd_characters(text))

    def calibrate(
        self,
        authentic: Iterable[Text],
        false_positive_rate: float = 0.05,
        *,
        progress: bool = False,
    ) -> float:
        """Sets and returns the threshold that flags at most this share of texts like `authentic`,
        on average. Use texts that the detector was not fitted on."""
        authentic = checked_texts(authentic, "authentic")
        rank = rank_for_false_positive_rate(len(authentic), false_positive_rate)
        self.threshold = float(np.sort(self.score(authentic, progress=progress))[rank])
        return self.threshold

    def save(self, folder: Folder) -> None:
        model = self.model
        identity = storage.ClassifierIdentity(model.name, model.fingerprint, model.max_length)
        learned = float(self.threshold), self.report, self._judge.state_dict()
        storage.save(Path(folder), storage.Stored(identity, self.profile, *learned))

    @classmethod
    def load(
        cls,
        folder: Folder | None = None,
        model: GatedClassifier | Folder | None = None,
        **options: Any,
    ) -> "Detector":
        """
        Args:
            folder: by default the bundled detector, for DistilBERT SST-2.
            model: its classifier, loaded or by name, if not the one that the folder names.
            options: for `GatedClassifier`, such as `device`.
        """
        path = BUNDLED if folder is None else Path(folder)
        stored = storage.load(path)
        fitted_on = stored.classifier
        if not isinstance(model, GatedClassifier):
            if not (name := model or fitted_on.name):
                raise AdvmaskError(f"the classifier of {path} had no name; give it as the model")
            options.setdefault("max_length", fitted_on.max_length)
            model = GatedClassifier.from_pretrained(name, **options)
        elif options:
            raise TypeError(f"{', '.join(options)} cannot change a model that is already loaded")
        if model.fingerprint != fitted_on.fingerprint:
            raise AdvmaskError(
                f"the detector in {path} belongs to another classifier: it was fitted on "
                f"{fitted_on.name!r} ({fitted_on.fingerprint[:12]}), and {model.name!r} is "
                f"{model.fingerprint[:12]}; give that classifier or fit a new detector"
            )
        if model.max_length != fitted_on.max_length:
            log.warning("The detector was fitted on texts cut at %d tokens.", fitted_on.max_length)
        with storage.reporting_damage(path), torch.random.fork_rng(devices=[]):
            sizes = model.num_layers, model.num_heads, model.hidden_size, len(model.labels)
            judge = Judge(stored.profile, *sizes)
            judge.load_state_dict(stored.weights)
        return cls(model, judge, stored.threshold, stored.report)
