"""Texts to unpadded tokens, and tokens to batches."""

import copy
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..errors import AdvmaskError
from ..texts import Text, sentences


class Tokens(NamedTuple):
    ids: np.ndarray
    types: np.ndarray
    truncated: bool


class TokenSpan(NamedTuple):
    sentence: int | None  # None for a special token
    start: int
    end: int


def _a_few_at_a_time(texts: Sequence[Text]) -> Iterator[list[Text]]:
    """An Encoding is far larger than its ids, and holds the whole text's tokens, cut or not."""
    some: list[Text] = []
    characters = 0
    for text in texts:
        some.append(text)
        characters += sum(map(len, sentences(text)))
        if characters > 100_000 or len(some) == 256:
            yield some
            some, characters = [], 0
    yield some


class PackingTokenizer:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise AdvmaskError("the tokenizer must be a fast one, as AutoTokenizer gives")
        # A copy, since each call to the user's tokenizer changes its padding and truncation.
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._uses_types = "token_type_ids" in tokenizer.model_input_names
        self._cuts_left = tokenizer.truncation_side == "left"
        self.max_length = max_length
        if max_length < (least := self._backend.num_special_tokens_to_add(True) + 2):
            raise AdvmaskError(f"max_length must be at least {least}, not {max_length}")

    def _kept(self, encoding: Any) -> slice | np.ndarray:
        """The tokens that fit, cut from the longer sentence first as transformers does.

        The library's own truncation also builds every combination of a pair's leftovers.
        """
        excess = len(encoding) - self.max_length
        if excess <= 0:
            return slice(None)
        owner = np.array(
            [-1 if sentence is None else sentence for sentence in encoding.sequence_ids]
        )
        shorter, longer = sorted((np.flatnonzero(owner == side) for side in (0, 1)), key=len)
        room = len(shorter) + len(longer) - excess
        share = min(len(shorter), room // 2)
        kept = owner < 0
        for places, count in ((shorter, share), (longer, room - share)):
            kept[(places[::-1] if self._cuts_left else places)[:count]] = True
        return kept

    def __call__(self, texts: Sequence[Text]) -> list[Tokens]:
        found = []
        for some in _a_few_at_a_time(texts):
            for encoding in self._backend.encode_batch_fast(some):
                kept = self._kept(encoding)
                ids, types = np.array(encoding.ids)[kept], np.array(encoding.type_ids)[kept]
                found.append(Tokens(ids, types * self._uses_types, len(ids) < len(encoding)))
        return found

    def word_numbers(self, texts: Sequence[Text]) -> list[np.ndarray]:
        """The word of each token, counted from 0 through the text; -1 for a special token."""
        found = []
        for encoding in chain.from_iterable(
            map(self._backend.encode_batch, _a_few_at_a_time(texts))
        ):
            owners = zip(encoding.sequence_ids, encoding.word_ids, strict=True)
            words = np.array([-1 if side is None else side << 32 | word for side, word in owners])
            words = words[self._kept(encoding)]
            found.append(np.unique(np.append(words, -1), return_inverse=True)[1][:-1] - 1)
        return found

    def spans(self, text: Text) -> list[TokenSpan]:
        """Where in the text each of its tokens lies."""
        encoding = self._backend.encode_batch([text])[0]
        owners, offsets = encoding.sequence_ids, encoding.offsets
        places = np.arange(len(encoding))[self._kept(encoding)]
        return [TokenSpan(owners[place], *offsets[place]) for place in places]


def whole_words(tokenizer: Any) -> dict[int, str]:
    """The tokens that are a word by themselves, by id, as plain text with no `##` or `Ġ`."""
    ids = sorted(tokenizer.get_vocab().values())
    texts = (text.strip() for text in tokenizer.backend_tokenizer.decode_batch([[i] for i in ids]))
    words = {
        i: text for i, text in zip(ids, texts, strict=True) if len(text) > 1 and text.isalpha()
    }
    again = tokenizer([f" {word}" for word in words.values()], add_special_tokens=False).input_ids
    return {i: word for (i, word), back in zip(words.items(), again, strict=True) if back == [i]}


def batch_by_tokens(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Indices of texts, longest first, in batches of at most `budget` tokens or one text."""
    batch: list[int] = []
    total = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        # The second bound is on the [B, S] grid that the last layer works in.
        if batch and (
            total + lengths[index] > budget or len(batch) * lengths[batch[0]] > 2 * budget
        ):
            yield batch
            batch, total = [], 0
        batch.append(index)
        total += lengths[index]
    if batch:
        yield batch
