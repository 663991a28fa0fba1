"""Characters that a reader cannot see, or takes for others. Tokenizers drop or garble them."""

import re
import unicodedata

from ..texts import Text, sentences

_MOST_NAMED = 10
_JOINERS = "\u200c\u200d"
# Blank or invisible, though Unicode files them as letters, marks or symbols.
_INVISIBLE = "\u034f\u115f\u1160\u2800\u3164\uffa0"
_SCRIPTS_LIKE_LATIN = ("CYRILLIC", "GREEK", "ARMENIAN", "CHEROKEE", "FULLWIDTH", "MATHEMATICAL")


def _is_latin(character: str) -> bool:
    return unicodedata.name(character, "").startswith("LATIN")


def _is_hidden(sentence: str, at: int) -> bool:
    character = sentence[at]
    if character in _JOINERS or "VARIATION SELECTOR" in unicodedata.name(character, ""):
        # Emoji, Persian and Indic scripts need these; Latin letters do not.
        return any(map(_is_latin, sentence[max(0, at - 1) : at + 2]))
    is_control = unicodedata.category(character) in ("Cf", "Cc") and character not in "\t\n\r"
    return is_control or character in _INVISIBLE


def _look_alikes(word: str) -> list[str]:
    """In a word that mixes Latin with a similar script, the letters of the rarer one."""
    latin = [letter for letter in word if _is_latin(letter)]
    other = [x for x in word if unicodedata.name(x, "").startswith(_SCRIPTS_LIKE_LATIN)]
    return min(other, latin, key=len)


def odd_characters(text: Text) -> str | None:
    found = []
    for sentence in sentences(text):
        if sentence.isascii() and sentence.isprintable():
            continue
        found += [("hidden", x) for at, x in enumerate(sentence) if _is_hidden(sentence, at)]
        for word in re.findall(r"\w+", sentence):
            found += [("look-alike", letter) for letter in _look_alikes(word)]
    names = [
        f"{kind} U+{ord(character):04X} {unicodedata.name(character, '(control)')}"
        for kind, character in dict.fromkeys(found)
    ]
    more = [f"and {len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return "; ".join(names[:_MOST_NAMED] + more) or None
