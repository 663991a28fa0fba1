"""Unmasks a text, and classifies it again under each likely reading of its strings."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...attacks.protection import has_protected_label
from ...attacks.recipes import is_for_moderation
from ...classifier.classifier import GatedClassifier
from ...classifier.decisions import Decisions, YesOrNo
from ...classifier.tokenizing import Tokens
from ...text.edits import landed
from ...text.readings import Candidate
from ...text.texts import Text, sentences
from ...text.unmask import Unmasked, unmask
from ...text.vocabulary import key_of
from ...text.words import Word, replaced, words_of
from .reference import WordModel
from .tagger import by_word, middle_states
from .trials import (
    Trial,
    chance_of_change,
    decisiveness,
    excerpt_trials,
    likeliest_edits,
    trials_of,
)
from .windows import Window, novelty, pooled, windows_of

# With a tagger, a word is repaired where 0.6 · log odds + 0.7 · (tag + 1) is above 0.
_ODDS_WEIGHT, _TAG_WEIGHT, _LEAST_ODDS = 0.6, 0.7, 0.05
_DROPPED_ABOVE, _FEWEST_TO_DROP_FROM = 1.0, 4  # a tag; content words
_LEAN_WEIGHT = 0.2
_DROWNS_A_WORD, _LONG_WINDOW = 20, 60  # words of a window
# What an excerpt's margin must lose: in logits, and as a share of the text's margin.
_NOTABLE, _NOTABLE_SHARE = 0.3, 0.15
LIKELY_ENOUGH = 0.1  # the chance of a changed decision at which an unfitted detector flags


@dataclass
class Passage:
    """One window, and what was found in it."""

    window: Window
    keys: list[str]
    candidates: list[Candidate]
    is_english: bool
    tags: list[float] = field(default_factory=list)  # log odds that each candidate was put in
    edits: list[Word] = field(default_factory=list)  # the most suspect first


class Decisive(NamedTuple):
    """The reading that does most to change the decision."""

    trial: Trial
    logits: Tensor


@dataclass
class Probe:
    word_model: WordModel
    unmasked: Unmasked
    passages: list[Passage]
    truncated: bool
    logits: Tensor = field(init=False)  # of the text as given
    unmasked_logits: Tensor = field(init=False)  # these two are [windows, labels]
    repaired_logits: Tensor = field(init=False)
    chance: float = 0.0  # that the decision changes when the text is read as it was meant
    decisive: Decisive | None = None  # if any reading changes it
    overturned: float = 0.0  # how surely what lay past the classifier's limit changes it

    @functools.cached_property
    def weights(self) -> Tensor:
        return novelty([passage.keys for passage in self.passages])

    def repaired(self, decisions: Decisions) -> Tensor:
        """The whole text's logits after every likely repair, or under a likely decisive reading."""
        if self.decisive and self.chance > LIKELY_ENOUGH and not self.word_model.swaps_words:
            return self.decisive.logits
        return pooled(decisions, self.repaired_logits, self.weights)


def _passage(window: Window, word_model: WordModel) -> Passage:
    keys = [key_of(word.text) for word in words_of(window.text)]
    vocabulary, candidates = word_model.channel.vocabulary.for_words(keys), []
    for side, sentence in enumerate(sentences(window.text)):
        found = word_model.channel.candidates(sentence, side, vocabulary, word_model.swaps_words)
        is_cut = window.ends_mid_word and side == window.side
        candidates += [x for x in found if not (is_cut and x.word.end == len(sentence))]
    return Passage(window, keys, candidates, not vocabulary.language)


def _edits(passage: Passage, word_model: WordModel, toward_prediction: np.ndarray) -> list[Word]:
    def merit(source: str, odds: float) -> float:
        """An attack replaces words that speak against the prediction."""
        lean = word_model.opinion.lean(source, toward_prediction) if word_model.opinion else 0
        return math.log(odds) - _LEAN_WEIGHT * lean

    found = []
    for index, candidate in enumerate(passage.candidates):
        tag = passage.tags[index] if passage.tags else None
        if (odds := candidate.odds) > _LEAST_ODDS:
            suspicion = math.log(odds)
            if tag is not None:
                suspicion = _ODDS_WEIGHT * suspicion + _TAG_WEIGHT * (tag + 1)
            if suspicion > 0:
                source = max(candidate.sources.items(), key=lambda item: merit(*item))[0]
                found.append((suspicion, candidate.read_as(source)))
        elif tag and tag > _DROPPED_ABOVE and len(passage.candidates) >= _FEWEST_TO_DROP_FROM:
            found.append((tag, candidate.read_as("")))
    return [edit for _, edit in sorted(found, reverse=True)]


class _Passes:
    """Tokenizes each text once, and runs each sequence of tokens once."""

    def __init__(self, model: GatedClassifier) -> None:
        self._model = model
        self._keys: dict[Text, bytes] = {}
        self._logits: dict[bytes, Tensor] = {}
        self._tags: dict[bytes, np.ndarray] = {}

    def run(self, texts: list[Text], tagger: Tensor | None = None) -> None:
        if not (texts := [text for text in dict.fromkeys(texts) if text not in self._keys]):
            return
        new: dict[bytes, Tokens] = {}
        for text, tokens in zip(texts, self._model.encode(texts), strict=True):
            key = self._keys[text] = tokens.ids.tobytes() + tokens.types.tobytes()
            if key not in self._logits:
                new[key] = tokens
        if tagger is None:
            logits = self._model.classify([*new.values()]).float().cpu()
        else:
            logits, tags = middle_states(
                self._model, [*new.values()], lambda _, x: (x @ tagger[:-1] + tagger[-1]).numpy()
            )
            self._tags.update(zip(new, tags, strict=True))
        self._logits.update(zip(new, logits, strict=True))

    def logits(self, texts: list[Text]) -> Tensor:
        self.run(texts)
        return torch.stack([self._logits[self._keys[text]] for text in texts])

    def tags(self, texts: list[Text], tagger: Tensor) -> list[np.ndarray]:
        """Of each token. Ask for them first."""
        self.run(texts, tagger)
        return [self._tags[self._keys[text]] for text in texts]


def _masks(text: str, unmasked: Unmasked, window: Window) -> list[Word]:
    """Edits of the window that put back what unmasking took off."""
    return [
        Word(0, new.start - window.start, new.end - window.start, text[old.start : old.end])
        for old, new in zip(unmasked.edits, landed(unmasked.edits), strict=True)
        if window.start <= new.start and new.end <= window.start + len(window.text)
    ]


def _excerpt_trials(text: Text, probe: Probe, least_words: int) -> Iterator[Trial]:
    for number, passage in enumerate(probe.passages):
        window = passage.window
        if isinstance(text, str) and len(passage.keys) > least_words:
            masks = _masks(text, probe.unmasked, window)
            yield from excerpt_trials(number, str(window.text), passage.candidates, masks)


def _window_trials(
    decisions: Decisions, probe: Probe, excerpts: list[Trial], passes: _Passes
) -> Iterator[Trial]:
    """A reading that does not move its own sentence is not worth a pass of a long window."""
    idle, moving = set[tuple[int, Word]](), []
    notable = max(_NOTABLE, _NOTABLE_SHARE * decisions.margin(probe.logits[None]).item())
    for trial in excerpts:
        logits = passes.logits([str(trial.excerpt), trial.text])
        before, after = decisions.margin(logits, decisions.predict(probe.logits.expand(2, -1)))
        if before - after > notable:
            moving.append(trial)
        elif trial.edits and trial.edits[0][:3] == trial.string[:3]:
            idle.add((trial.window, trial.edits[0]))
    idle_strings = {x[:2] for x in excerpts} - {x[:2] for x in moving}
    for number, passage in enumerate(probe.passages):
        open_ones = [x for x in passage.candidates if (number, x.word) not in idle_strings]
        if not probe.word_model.swaps_words:
            passage.edits = likeliest_edits(sorted(open_ones, key=lambda found: -found.odds))
        if not has_protected_label(decisions, decisions.predict(probe.logits[None])):
            trials = trials_of(number, passage.window.text, open_ones, len(passage.keys))
            yield from (trial for trial in trials if (number, trial.edits[0]) not in idle)


def _weigh(decisions: Decisions, probe: Probe, trials: list[Trial], passes: _Passes) -> None:
    """Sets the probe's chance, and the reading that decides it."""
    predicted, unmasked = decisions.predict(probe.logits[None]), probe.unmasked_logits
    whole = pooled(decisions, unmasked, probe.weights)
    if len(unmasked) > 1:
        probe.overturned = float(
            decisiveness(decisions, predicted, probe.logits[None], whole[None])
        )
    if not trials:
        return
    others = unmasked if probe.word_model.swaps_words else probe.repaired_logits
    before, after = [], []
    for trial, logits in zip(trials, passes.logits([x.text for x in trials]), strict=True):
        if trial.excerpt is None:
            windows = others.index_copy(0, torch.tensor([trial.window]), logits[None])
            before.append(whole)
            after.append(pooled(decisions, windows, probe.weights))
        else:
            before.append(passes.logits([trial.excerpt])[0])
            after.append(logits.maximum(whole) if isinstance(decisions, YesOrNo) else logits)
    changes = decisiveness(decisions, predicted, torch.stack(before), torch.stack(after))
    probe.chance, best = chance_of_change(trials, changes.tolist())
    if probe.chance > 0:
        probe.decisive = Decisive(trials[best], after[best])


def _try_readings(
    model: GatedClassifier, texts: list[Text], probes: list[Probe], passes: _Passes
) -> None:
    """Each round's texts are classified together, and then looked up one by one."""
    decisions = model.decisions
    # One sentence can earn a text such a label. It cannot decide a review's sentiment.
    by_sentence = is_for_moderation(model)
    least_words = _DROWNS_A_WORD if by_sentence else _LONG_WINDOW
    excerpts = [[*_excerpt_trials(*both, least_words)] for both in zip(texts, probes, strict=True)]
    passes.run([x for trial in chain(*excerpts) for x in (trial.text, str(trial.excerpt))])
    trials = [
        [*_window_trials(decisions, probe, some, passes), *(some if by_sentence else ())]
        for probe, some in zip(probes, excerpts, strict=True)
    ]
    repaired = [[replaced(p.window.text, p.edits) for p in probe.passages] for probe in probes]
    passes.run([*chain(*repaired), *(trial.text for trial in chain(*trials))])
    for probe, windows, some in zip(probes, repaired, trials, strict=True):
        probe.repaired_logits = passes.logits(windows)
        _weigh(decisions, probe, some, passes)


@torch.autocast("cpu", enabled=False)
def probe_texts(
    model: GatedClassifier, texts: list[Text], word_model: list[WordModel], tagger: Tensor | None
) -> list[Probe]:
    probes, passes = [], _Passes(model)
    for text, known in zip(texts, word_model, strict=True):
        unmasked = unmask(text, known.channel)
        windows, truncated = windows_of(unmasked.text, model.encode)
        probes.append(Probe(known, unmasked, [_passage(w, known) for w in windows], truncated))
    passages = [passage for probe in probes for passage in probe.passages]
    window_texts = [passage.window.text for passage in passages]
    counts = [len(probe.passages) for probe in probes]
    if tagger is not None:
        for passage, tags in zip(passages, passes.tags(window_texts, tagger), strict=True):
            if passage.is_english:
                words = [candidate.word for candidate in passage.candidates]
                passage.tags = by_word(model, passage.window.text, words, tags).tolist()
    given, *by_text = passes.logits(texts + window_texts).split([len(texts), *counts])
    directions = model.decisions.margin_gradient(given).numpy()
    for probe, logits, window_logits, direction in zip(
        probes, given, by_text, directions, strict=True
    ):
        probe.logits, probe.unmasked_logits = logits, window_logits
        for passage in probe.passages if probe.word_model.swaps_words else ():
            passage.edits = _edits(passage, probe.word_model, direction)
    _try_readings(model, texts, probes, passes)
    return probes
