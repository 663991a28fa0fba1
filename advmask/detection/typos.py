"""A careless typist: texts with slips that leave the classifier's prediction alone."""

import re
import string
from random import Random

from ..texts import Text, sentences
from .measuring import LOGITS, Measurements

_LONG_WORD = re.compile(r"[^\W\d_]{4,}")


def _mistyped(sentence: str, draw: Random) -> str:
    """One or two letters dropped, doubled, replaced or swapped with the next, in random words."""
    words = list(_LONG_WORD.finditer(sentence))
    chosen = draw.sample(words, min(len(words), draw.choice((1, 1, 2))))
    for word in sorted(chosen, key=lambda word: -word.start()):
        at = draw.randrange(word.start(), word.end() - 1)
        here, after = sentence[at], sentence[at + 1]
        other = draw.choice(string.ascii_lowercase)
        slip = draw.choice((after, here + here + after, other + after, after + here))
        sentence = sentence[:at] + slip + sentence[at + 2 :]
    return sentence


def harmless_typos(measurements: Measurements, texts: list[Text], seed: int) -> dict[Text, Text]:
    """Each text to its mistyped copy, where that differs and has the same class."""
    if not texts:
        return {}
    copies: list[Text] = []
    for text in texts:
        last = _mistyped(sentences(text)[-1], Random(ascii((seed, text))))
        copies.append(last if isinstance(text, str) else (text[0], last))
    before, after = (measurements(LOGITS, some)["logits"].argmax(1) for some in (texts, copies))
    rows = zip(texts, copies, (before == after).tolist(), strict=True)
    return {text: copy for text, copy, harmless in rows if harmless and copy != text}
