"""Sets of adversarial texts for training and for testing."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from random import Random
from typing import TypeVar

from ..text.texts import Text
from .records import AttackRecord
from .runner import Attacker
from .search import Outcome

log = logging.getLogger(__name__)
Item = TypeVar("Item")
CONFIDENT = 0.99
# An attack that seldom works gets this many sources for each success that is wanted.
_PATIENCE = 20


def tallied(attacker: Attacker, by_text: Iterable[list[Outcome]]) -> Iterator[list[AttackRecord]]:
    """The stages of each attack that succeeded. Ends by saying how each kind did."""
    tried, won, queries = Counter[str](), Counter[str](), Counter[str]()
    for outcomes in by_text:
        for outcome in outcomes:
            tried[outcome.attack] += 1
            queries[outcome.attack] += outcome.queries
            if stages := outcome.reaching(attacker.config.min_confidence):
                won[outcome.attack] += 1
                yield stages
    width = max(map(len, tried), default=0)
    for name, count in sorted(tried.items()):
        tally = won[name], count, queries[name] / count
        log.info("%s fooled it on %d of %d, at %.0f queries each", name.ljust(width), *tally)


def for_training(
    attacker: Attacker,
    texts: list[Text],
    attacks: Sequence[str] | None,
    tries: int,
    high_confidence: bool,
    most: int | None = None,
) -> tuple[list[AttackRecord], list[AttackRecord]]:
    """Each success as it first fooled the classifier, and with `high_confidence` the more confident
    text that the same search then reached, where there is one."""
    by_text = attacker.attempts(
        attacker.targets(texts), attacks, tries, aim_for=CONFIDENT * high_confidence
    )
    found = list(islice(tallied(attacker, by_text), most))
    return [stages[0] for stages in found], [stages[-1] for stages in found if len(stages) > 1]


def shuffled(items: list[Item], *seed: object) -> list[Item]:
    return Random(ascii(seed)).sample(items, len(items))


def until_enough(
    attacker: Attacker, texts: list[Text], attacks: Sequence[str], count: int, aim_for: float = 0.0
) -> list[AttackRecord]:
    """One random attack on one random text after another. It may come up short."""
    sources = shuffled(attacker.targets(texts), attacker.config.seed, list(attacks))
    by_text = attacker.attempts(sources[: _PATIENCE * count], attacks, 1, aim_for=aim_for)
    return list(islice((outcome.record for (outcome,) in by_text if outcome.record), count))


def with_quota(
    attacker: Attacker, texts: list[Text], attacks: Sequence[str], quota: int
) -> list[AttackRecord]:
    records = []
    for name in attacks:
        found = until_enough(attacker, texts, [name], quota)
        if len(found) < quota:
            log.warning("%s met only %d of its quota of %d.", name, len(found), quota)
        records += found
    return records
