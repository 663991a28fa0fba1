"""Cuts a text into the pieces that the report marks: suspects, odd characters, unread parts."""

import itertools
import re
import unicodedata
from typing import NamedTuple

from ..data.characters import _is_hidden, _look_alikes
from ..texts import Text, sentences
from .suspects import Suspect


class Piece(NamedTuple):
    text: str  # empty for a hidden character, which must not act on the page
    code: str = ""  # of an odd character
    name: str = ""


class Run(NamedTuple):
    pieces: list[Piece]
    rank: int  # of a suspect, from 1; else 0
    unread: bool


def _odd_pieces(sentence: str) -> dict[int, Piece]:
    shown = {at: "" for at in range(len(sentence)) if _is_hidden(sentence, at)}
    for word in re.finditer(r"\w+", sentence):
        odd = set(_look_alikes(word[0]))
        shown |= {at: x for at, x in enumerate(word[0], word.start()) if x in odd}
    return {
        at: Piece(text, f"U+{ord(sentence[at]):04X}", unicodedata.name(sentence[at], "control"))
        for at, text in shown.items()
    }


def _runs(sentence: str, ranks: dict[int, int], read: range) -> list[Run]:
    odd, runs = _odd_pieces(sentence), []
    places = range(len(sentence))
    for marks, run in itertools.groupby(places, lambda at: (ranks.get(at, 0), at not in read)):
        pieces = [
            [odd[at] for at in part] if is_odd else [Piece("".join(sentence[at] for at in part))]
            for is_odd, part in itertools.groupby(run, odd.__contains__)
        ]
        runs.append(Run([*itertools.chain(*pieces)], *marks))
    return runs


def marked_sentences(
    text: Text, suspects: list[Suspect], read: list[tuple[int, int]]
) -> list[list[Run]]:
    """`read` is empty if the model saw the whole text."""
    marked = []
    for side, sentence in enumerate(sentences(text)):
        ranks = {
            at: rank
            for rank, suspect in enumerate(suspects, 1)
            if suspect.sentence == side + 1
            for at in range(suspect.start, suspect.end)
        }
        marked.append(_runs(sentence, ranks, range(*read[side]) if read else range(len(sentence))))
    return marked
