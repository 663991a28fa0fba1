"""Runs many searches at once, classifying their candidates together."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from random import Random
from typing import Any

from ..errors import AdvmaskError
from ..journal import Journal
from ..models.classifier import GatedClassifier
from ..texts import Text, checked_texts
from .draft import Draft
from .recipes import Recipes
from .records import AttackConfig, AttackRecord
from .saliency import Source, study
from .search import Asking, Outcome, Recipe, Result, Search

# How many searches run side by side. They are also one piece of saved work.
_SEARCHES = {"cpu": 32, "cuda": 1024}


def attack(
    model: GatedClassifier,
    texts: Iterable[Text],
    attacks: Sequence[str] | None = None,
    config: AttackConfig | None = None,
    *,
    tries: int | None = None,
    progress: bool = False,
    work: str | os.PathLike[str] | None = None,
) -> list[AttackRecord]:
    """The attacks that changed the model's prediction, in the order of `texts`.

    Args:
        attacks: names; by default all that have their resources.
        tries: if given, a text gets up to this many attacks, drawn at random, until one succeeds.
            Otherwise it gets every attack.
        work: a folder for finished work, from which a stopped run goes on.
    """
    by_text = attempts(
        model, texts, attacks, config or AttackConfig(), tries, progress, Journal(work)
    )
    return [outcome.record for outcomes in by_text for outcome in outcomes if outcome.record]


def attempts(
    model: GatedClassifier,
    texts: Iterable[Text],
    attacks: Sequence[str] | None,
    config: AttackConfig,
    tries: int | None,
    progress: bool,
    journal: Journal,
) -> Iterator[list[Outcome]]:
    """Each text's outcomes, failures included."""
    if tries is not None and tries < 1:
        raise AdvmaskError(f"tries must be at least 1, not {tries}")
    texts, maker = checked_texts(texts), Recipes(model, config)
    recipes = maker.chosen(attacks)
    settings = "attack", model._identity, [r.name for r in recipes], maker.versions, config, tries
    size = -(-_SEARCHES[model.device.type] // (1 if tries else len(recipes)))
    compute = functools.partial(_attack_chunk, model, recipes, config, tries)
    for outcomes in journal.by_text(
        settings, texts, size, compute, "attacking" if progress else None
    ):
        yield [
            Outcome(name, n, saved and AttackRecord.from_json(saved)) for name, n, saved in outcomes
        ]


def _attack_chunk(
    model: GatedClassifier,
    recipes: list[Recipe],
    config: AttackConfig,
    tries: int | None,
    texts: list[Text],
) -> list[list[Any]]:
    unknown = model.tokenizer.unk_token or ""

    def until_one_succeeds(source: Source, some: list[Recipe]) -> Asking[list[Outcome]]:
        outcomes = []
        for recipe in some:
            outcomes.append((yield from Search(source, recipe, config, unknown).run()))
            if outcomes[-1].record:
                break
        return outcomes

    searches, owners = [], []
    for index, source in enumerate(study(model, [Draft.of(t, config.sentence) for t in texts])):
        draw = Random(ascii((config.seed, texts[index])))
        lines = [draw.sample(recipes, len(recipes))[:tries]] if tries else [[r] for r in recipes]
        searches += [until_one_succeeds(source, line) for line in lines]
        owners += [index] * len(lines)
    by_text: list[list[Any]] = [[] for _ in texts]
    for index, outcomes in zip(owners, _run_together(model, searches), strict=True):
        by_text[index] += [(o.attack, o.queries, o.record and asdict(o.record)) for o in outcomes]
    return by_text


def _run_together(model: GatedClassifier, searches: list[Asking[Result]]) -> list[Result]:
    results: dict[int, Result] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(searches)))
    while answers:
        questions = {}
        for index, answer in answers.items():
            try:
                questions[index] = searches[index].send(answer)
            except StopIteration as finished:
                results[index] = finished.value
        texts = [text for question in questions.values() for text in question]
        scores = iter(model.logits(texts).log_softmax(1).tolist())
        answers = {index: list(islice(scores, len(asked))) for index, asked in questions.items()}
    return [results[index] for index in range(len(searches))]
