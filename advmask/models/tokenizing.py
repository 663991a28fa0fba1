"""Texts to unpadded tokens, and tokens to batches."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import AdvmaskError
from ..texts import Text


class Tokens(NamedTuple):
    ids: np.ndarray
    types: np.ndarray
    truncated: bool


class TokenSpan(NamedTuple):
    sentence: int | None  # None for a special token
    start: int
    end: int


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
        for start in range(0, len(texts), 256):  # an Encoding is far larger than its ids
            for encoding in self._backend.encode_batch_fast(list(texts[start : start + 256])):
                kept = self._kept(encoding)
                ids, types = np.array(encoding.ids)[kept], np.array(encoding.type_ids)[kept]
                found.append(Tokens(ids, types * self._uses_types, len(ids) < len(encoding)))
        return found

    def spans(self, text: Text) -> list[TokenSpan]:
        """Where in the text each of its tokens lies."""
        encoding = self._backend.encode_batch([text])[0]
        owners, offsets = encoding.sequence_ids, encoding.offsets
        places = np.arange(len(encoding))[self._kept(encoding)]
        return [TokenSpan(owners[place], *offsets[place]) for place in places]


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
