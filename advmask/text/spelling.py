"""The noisy channel: the words w that a string may stand for, each with P(w) · P(string | w).

A beam search reads the string a character at a time along a word list's prefixes, so its time is
linear in the string's length. Every disguise and slip is a step of that search, and they combine.
"""

import functools
import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from .lookalikes import folded, without_marks

# The chance that a word is disguised at all, and then that of each step.
ALTERED = 0.1
LOOKALIKE, _SOUNDALIKE, _VOWEL_FOR_VOWEL, _WRONG_LETTER = 0.3, 0.02, 0.005, 0.0005
_REPEATED, _STRETCHED, _EXTRA_LETTER, _SWAPPED = 0.2, 0.7, 0.002, 0.05
_LOST_DOUBLE, _LOST_VOWEL, _LOST_LETTER, _LOST_SPACE = 0.2, 0.08, 0.015, 0.3
_PAIRED, _LOST_AFTER_A_SPACE = 0.05, 0.005
_BLANK, _MISUSED_SIGN = 0.15, 0.01  # for any letter or none: a star or an emoji; another sign
_HIGHEST_PRIOR = 1e-4  # nobody disguises "the" more often than an insult
_HIGHEST_GLUE = {1: 2e-2, 2: 2e-3, 3: 2e-3}  # by length
_BEAM = 24
_VOWELS = "aeiou"
# No standard lists these, unlike look-alike letters.
LEET = {"0": "o", "1": "il", "2": "zr", "3": "e", "4": "a", "5": "s", "6": "gb", "7": "t", "8": "b"}
LEET |= {"9": "g", "@": "a", "$": "s", "!": "i", "¡": "i", "|": "li", "+": "t", "€": "e", "¢": "c"}
LEET |= {"þ": "p", "£": "le", "¥": "y", "©": "c", "®": "r", "⭕": "o"}
_TWO_FOR_ONE = {"()": "o", "ph": "f", "rn": "m", "vv": "w", "oo": "u", "ee": "iy"}
_TWO_FOR_ONE |= {"00": "u", "33": "iy", "ew": "u"}
_SOUNDS = {"k": "c", "c": "k", "z": "s", "y": "i", "i": "yl", "l": "i", "v": "u", "q": "g"}
_SOUNDS |= {"m": "n", "n": "m"}
_ONE_SOUND = {"ck", "mb", "mn"}


def prior(frequency: float) -> float:
    """P(w), flattened: the word that someone disguises is seldom the commonest that fits."""
    flattened: float = frequency**0.75 * 1e-5**0.25
    return flattened


class WordIndex:
    """A word list as a tree of prefixes, of which only the branches in use are built."""

    def __init__(self, frequencies: Mapping[str, float]) -> None:
        self._words = sorted(frequencies)
        self._sorted_frequencies = [frequencies[word] for word in self._words]
        self.frequencies = frequencies
        self.next_letters = functools.lru_cache(50_000)(self._next_letters)

    def __contains__(self, word: str) -> bool:
        """Any string can be cut into short pieces that a list holds, so those must be common."""
        return self.frequencies.get(word, 0) > (0 if len(word) > 2 else 1e-3)

    def _next_letters(self, prefix: str) -> dict[str, float]:
        """Each with the prior of the likeliest word that goes on so, the highest first."""
        start, found = bisect_right(self._words, prefix), {}
        stop = bisect_left(self._words, prefix + "\U0010ffff", start)
        while start < stop:
            letter = self._words[start][len(prefix)]
            end = bisect_left(self._words, prefix + chr(ord(letter) + 1), start, stop)
            found[letter], start = prior(max(self._sorted_frequencies[start:end])), end
        return dict(sorted(found.items(), key=lambda item: -item[1]))


class _Character(NamedTuple):
    """The chances of writing it."""

    for_letters: dict[str, float]
    for_any: float
    for_nothing: float


@functools.lru_cache(4096)
def _character(written: str) -> _Character:
    base = without_marks(written)
    resembled = LEET.get(written) or (base if base.isascii() else folded(base)).lower()
    letters = dict.fromkeys(resembled, LOOKALIKE) | {written: 1.0}
    if not base or written in "\u200d'":  # a mark, or a joiner
        return _Character(letters, 0, _STRETCHED)
    if written.isalpha():
        vowels = dict.fromkeys(_VOWELS if resembled in _VOWELS else "", _VOWEL_FOR_VOWEL)
        letters = vowels | dict.fromkeys(_SOUNDS.get(written, ""), _SOUNDALIKE) | letters
        return _Character(
            letters, _WRONG_LETTER if written.isascii() else _MISUSED_SIGN, _EXTRA_LETTER
        )
    anything = _MISUSED_SIGN if resembled.isalnum() else _BLANK
    return _Character(letters, anything, anything)


class _Path(NamedTuple):
    promise: float  # its chance, if it ends in the likeliest word that it still can
    chance: float
    words: str  # those finished, each followed by a space
    prefix: str


class _Beam:
    """The likeliest ways to read a string up to one place."""

    def __init__(self, floor: float) -> None:
        self.floor, self._paths = floor, dict[tuple[str, str], _Path]()

    def add(self, chance: float, best_prior: float, words: str, prefix: str) -> None:
        if (promise := chance * best_prior) > self.floor:
            state = words[-4:], prefix  # of the ways to cut a string that end alike, one is kept
            if state not in self._paths or chance > self._paths[state].chance:
                self._paths[state] = _Path(promise, chance, words, prefix)

    def best(self) -> list[_Path]:
        paths = heapq.nlargest(_BEAM, self._paths.values())
        if len(paths) == _BEAM:
            self.floor = paths[-1].promise
        return paths


def _lost(words: str, prefix: str, letter: str, following: str = "") -> float:
    """The chance that this letter was left out in that place."""
    if words:
        return _LOST_AFTER_A_SPACE
    if letter == prefix[-1:] or not _ONE_SOUND.isdisjoint(
        (prefix[-1:] + letter, letter + following)
    ):
        return _LOST_DOUBLE
    return _LOST_VOWEL if prefix and letter in _VOWELS else _LOST_LETTER


def _one_letter_away(key: str, index: WordIndex) -> Iterator[tuple[str, float]]:
    """Each word that gives `key` by one wrong or lost letter, with the chance of that slip. The
    beam cannot be trusted with these: early in a word, too many other prefixes are as likely."""
    for at, written in enumerate(key):
        prefix = key[:at]
        for letter in index.next_letters(prefix):
            if (word := prefix + letter + key[at + 1 :]) in index:
                yield word, _character(written).for_any
            if (word := prefix + letter + key[at:]) in index:
                yield word, _lost("", prefix, letter, written)


def likely_words(
    key: str, index: WordIndex, prior_of: Callable[[str], float], floor: float, slip: float
) -> dict[str, float]:
    """Each word, or run of words, whose P(w) · P(key | w) is above `floor`. `slip` scales the
    chances of a lost, a doubled, a wrong and an extra letter."""
    beams = [_Beam(floor) for _ in range(len(key) + 1)]
    beams[0].add(ALTERED, 1, "", "")
    for at, written in enumerate(key):
        for _, chance, words, prefix in beams[at].best():
            if prefix in index:
                # Short words glue a phrase together, so their priors are not flattened here.
                glue = min(index.frequencies[prefix], _HIGHEST_GLUE.get(len(prefix), 0))
                chance *= max(prior_of(prefix), glue)
                chance *= 1 if words else _LOST_SPACE
                beams[at].add(chance, prior(0.05), f"{words}{prefix} ", "")
        (for_letters, for_any, for_nothing), after = _character(written), beams[at + 1]
        if for_any != _BLANK:
            for_any, for_nothing = for_any * (1 if written in LEET else slip), for_nothing * slip
        evident = max(for_letters, key=lambda letter: (letter.isalpha(), for_letters[letter]))
        repeat = _STRETCHED if at > 1 and key[at - 2 : at] == 2 * written else _REPEATED * slip
        paths, least = beams[at].best(), max(floor, 0.01 * beams[at].floor)
        for promise, chance, words, prefix in paths:
            letters = index.next_letters(prefix)
            is_repeat = for_letters.get(prefix[-1:], 0) >= LOOKALIKE
            after.add(
                chance * max(for_nothing, repeat * is_repeat), promise / chance, words, prefix
            )
            for letter in filter(letters.__contains__, for_letters):
                # Whoever writes one sign for half of a double letter does so for the other half.
                is_double = prefix[-1:] == letter and key[at - 1] == written
                step = max(for_letters[letter], _STRETCHED * is_double)
                after.add(chance * step, letters[letter], words, prefix + letter)
            for letter, best_prior in letters.items():
                if chance * best_prior * _LOST_DOUBLE < least:
                    break
                after.add(chance * for_any, best_prior, words, prefix + letter)
                lost = chance * slip * _lost(words, prefix, letter, evident) * for_letters[evident]
                if lost * best_prior > least:
                    best_prior = index.next_letters(prefix + letter).get(evident, 0)
                    after.add(lost, best_prior, words, prefix + letter + evident)
            for letter in _TWO_FOR_ONE.get(key[at : at + 2], ""):
                beams[at + 2].add(chance * _PAIRED, letters.get(letter, 0), words, prefix + letter)
            if (second := key[at + 1 : at + 2]) in letters:
                best_prior = index.next_letters(prefix + second).get(written, 0)
                beams[at + 2].add(chance * _SWAPPED, best_prior, words, prefix + second + written)
    found: dict[str, float] = {}
    for _, chance, words, prefix in beams[-1].best():
        for last in [x for x in ("", *index.next_letters(prefix)) if prefix + x in index]:
            word_prior = min(prior_of(prefix + last), 1 if words else _HIGHEST_PRIOR)
            total = chance * word_prior * (slip * _lost(words, prefix, last) if last else 1)
            if total > found.get(words + prefix + last, floor):
                found[words + prefix + last] = total
    for word, chance in _one_letter_away(key, index) if key.isalpha() else ():
        total = ALTERED * slip * chance * min(prior_of(word), _HIGHEST_PRIOR)
        if total > found.get(word, floor):
            found[word] = total
    return found
