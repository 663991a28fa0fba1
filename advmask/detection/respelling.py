"""Undoes likely typos, with the tokenizer's own vocabulary for a dictionary."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..models.tokenizing import Tokens, whole_words

_ANY, _LONGEST = "\0", 24


def _with_a_letter_unknown(word: str) -> Iterator[str]:
    return (word[:i] + _ANY + word[i + 1 :] for i in range(len(word)))


class Respeller:
    """A word of several tokens becomes a one-token word that is one edit away. Of several it takes
    the lowest id, since vocabularies list their common words first."""

    def __init__(self, tokenizer: Any) -> None:
        self._decode = tokenizer.backend_tokenizer.decode
        self._ids = {
            form: number
            for number, word in sorted(whole_words(tokenizer).items(), reverse=True)
            for form in (word, *_with_a_letter_unknown(word))
        }

    def _nearest(self, word: str) -> int | None:
        if not word.isalpha() or len(word) > _LONGEST:
            return None
        forms = [*_with_a_letter_unknown(word), word + _ANY]
        for i in range(len(word)):
            head, tail = word[:i], word[i:]
            forms += head + tail[1:], head + tail[1::-1] + tail[2:], head + _ANY + tail
        return min((self._ids[form] for form in forms if form in self._ids), default=None)

    def __call__(self, tokens: Tokens, words: np.ndarray) -> tuple[Tokens, np.ndarray]:
        """The new tokens, and whether each word changed. `words` numbers each token's word."""
        pieces = np.bincount(words[words >= 0])
        ids, kept = tokens.ids.copy(), np.ones(len(words), bool)
        changed = np.zeros(len(pieces), bool)
        for word in np.flatnonzero(pieces > 1):
            places = np.flatnonzero(words == word)
            nearest = self._nearest(self._decode(ids[places].tolist()).strip())
            if nearest is not None:
                ids[places[0]], kept[places[1:]], changed[word] = nearest, False, True
        return tokens._replace(ids=ids[kept], types=tokens.types[kept]), changed
