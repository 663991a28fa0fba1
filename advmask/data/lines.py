"""A file's lines, of which none can fill the memory."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

from ..texts import MOST_CHARACTERS

# Room for a pair of the longest texts with each character as a JSON escape, and other columns.
MOST_ROW_CHARACTERS = 16 * MOST_CHARACTERS


class LongLine(NamedTuple):
    """What is kept of a line that is too long to hold."""

    length: int
    quotes: int  # CSV needs their number to tell where the row ends


Line = str | LongLine
FromTheTop = Callable[[], Iterator[Line]]  # a call ends the use of the iterator before it


def lines_of(stream: TextIO) -> Iterator[Line]:
    size, mark = MOST_ROW_CHARACTERS + 1, "\ufeff"
    while line := stream.readline(size):
        if len(line) < size:
            yield line.removeprefix(mark)
        else:
            length, quotes = size, line.count('"')
            while len(line) == size and not line.endswith("\n"):
                line = stream.readline(size)
                length, quotes = length + len(line), quotes + line.count('"')
            yield LongLine(length, quotes)
        mark = ""


def is_blank(line: Line) -> bool:
    return isinstance(line, str) and not line.strip()


def too_long(length: int) -> str:
    return f"has {length:,} characters; the limit for a text is {MOST_CHARACTERS:,}"
