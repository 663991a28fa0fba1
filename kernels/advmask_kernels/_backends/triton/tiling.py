"""The tile tables of the attention kernels.

Every entry fits the 99 KB of shared memory of the smallest supported cards. There is no autotuning:
it would stall the stream, and could pick tiles that round differently from run to run.
"""

from typing import NamedTuple

import torch

LARGEST_HEAD = 128


class ShortTiles(NamedTuple):
    """One tile holds a sample's queries, and one its keys."""

    tile: int
    num_warps: int


class LongTiles(NamedTuple):
    """A program owns a tile of queries or of keys, and walks the other in steps."""

    tile: int
    step: int
    num_warps: int
    num_stages: int


class Tiling(NamedTuple):
    short: tuple[ShortTiles, ...]  # rising; longer samples take the three below
    forward: LongTiles
    query_backward: LongTiles
    key_backward: LongTiles


# A warp to every 16 rows keeps each softmax row within one warp. Hopper's wgmma starts at 64 rows.
_UP_TO_64 = (ShortTiles(16, 1), ShortTiles(32, 2), ShortTiles(64, 4))
# Without tensor cores, operands sit in registers, so tiles are smaller and have more threads.
_FLOAT32_SHORT = (ShortTiles(16, 4), ShortTiles(32, 8))

# By bytes an element, and the largest head size served.
TILINGS = {
    (2, 64): Tiling(
        short=(*_UP_TO_64, ShortTiles(128, 8)),
        forward=LongTiles(128, 64, 4, 3),
        query_backward=LongTiles(64, 64, 4, 3),
        key_backward=LongTiles(64, 64, 4, 3),
    ),
    (2, LARGEST_HEAD): Tiling(
        short=_UP_TO_64,
        forward=LongTiles(128, 64, 8, 2),
        query_backward=LongTiles(64, 32, 4, 3),
        key_backward=LongTiles(64, 32, 4, 3),
    ),
    (4, 64): Tiling(
        short=_FLOAT32_SHORT,
        forward=LongTiles(64, 32, 8, 2),
        query_backward=LongTiles(64, 32, 8, 2),
        key_backward=LongTiles(64, 32, 8, 2),
    ),
    (4, LARGEST_HEAD): Tiling(
        short=_FLOAT32_SHORT,
        forward=LongTiles(32, 32, 8, 2),
        query_backward=LongTiles(32, 32, 8, 2),
        key_backward=LongTiles(32, 32, 8, 2),
    ),
}


def tiling_for(dtype: torch.dtype, size: int) -> Tiling:
    return TILINGS[dtype.itemsize, 64 if size <= 64 else LARGEST_HEAD]


def short_tiles(tiling: Tiling, length: int) -> ShortTiles | None:
    return next((tiles for tiles in tiling.short if length <= tiles.tile), None)
