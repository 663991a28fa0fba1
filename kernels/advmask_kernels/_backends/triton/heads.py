"""What the attention kernels share: finding a program's head, and moving its rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)  # the hardware's exponential is exp2
HIDDEN = tl.constexpr(float("-inf"))
LOWEST = tl.constexpr(-3e38)  # the maximum of no logits: finite, as inf - inf would be NaN

# Triton compiles anew for an integer that is 1 or a multiple of 16. Strides need that, for 16-byte
# loads. Lengths opt out, which only plain arguments can, not the members of a tuple.
attention_kernel = triton.jit(do_not_specialize=["queries", "keys", "rows"])


class Strided(NamedTuple):
    """A tensor of heads. When packed, the outer dimension is the row."""

    data: Any
    outer_stride: int
    head_stride: int
    row_stride: int


class Problem(NamedTuple):
    """The small arguments of an `AttentionCall`. The code for one that is None is not compiled."""

    gates: Any
    score_gates: Any
    key_mask: Any
    offsets: Any
    heads: int
    scale: float
    # 0 or 1. An integer would be compiled in, and Triton 3.6's interpreter takes no bool.
    exact_gates: float
    exact_score_gates: float


class Head(NamedTuple):
    """One head of one sample, as a program sees it."""

    index: tl.tensor  # into [B, H]
    sample: tl.tensor
    number: tl.tensor
    outer: tl.tensor  # the sample, or its first row when packed
    statistics: tl.tensor  # where its first query is in a [H, rows] buffer
    queries: tl.tensor
    keys: tl.tensor
    gate: tl.tensor
    factor: tl.tensor  # from Q Kᵀ to logits
    needed: tl.tensor  # False: nothing of the head may be read
    scored: tl.tensor  # False: Q and K may not be read
    columns: tl.tensor
    real_columns: tl.tensor


@triton.jit
def _read_gate(gates: "tl.tensor | None", index: tl.tensor) -> tl.tensor:
    return tl.full((), 1, tl.float32) if gates is None else tl.load(gates + index)


@triton.jit
def _read_offset(problem: Problem, sample: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Nobody has checked offsets that live on a GPU."""
    return tl.minimum(tl.maximum(tl.load(problem.offsets + sample), 0), rows)


@triton.jit
def locate(
    problem: Problem,
    index: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
) -> Head:
    """`queries` and `keys` bound a sample's lengths, and `rows` counts the queries of them all."""
    sample = (index // problem.heads).to(tl.int64)
    number = (index % problem.heads).to(tl.int64)
    gate = _read_gate(problem.gates, index)
    score_gate = _read_gate(problem.score_gates, index)
    if problem.offsets is None:
        outer = sample
        first_row = sample * queries
    else:
        start = _read_offset(problem, sample, rows)
        queries = tl.minimum(tl.maximum(_read_offset(problem, sample + 1, rows) - start, 0), keys)
        keys = queries
        outer = start.to(tl.int64)
        first_row = outer
    columns = tl.arange(0, width)[None, :]
    return Head(
        index,
        sample,
        number,
        outer,
        number * rows + first_row,
        queries,
        keys,
        gate,
        score_gate * problem.scale,
        # Flags first: the interpreter takes a comparison of two floats for a float.
        ((problem.exact_gates != 0) | (gate != 0)) & (keys > 0),
        (problem.exact_score_gates != 0) | (score_gate != 0),
        columns,
        columns < size,
    )


@triton.jit
def load_rows(tensor: Strided, head: Head, positions: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Rows that are not wanted cost no memory traffic, and come back as zeros."""
    first = tensor.data + (head.outer * tensor.outer_stride + head.number * tensor.head_stride)
    pointers = first + positions.to(tl.int64)[:, None] * tensor.row_stride + head.columns
    return tl.load(pointers, wanted[:, None] & head.real_columns, other=0.0)


@triton.jit
def store_rows(
    tensor: Strided, head: Head, positions: tl.tensor, wanted: tl.tensor, values: tl.tensor
) -> None:
    first = tensor.data + (head.outer * tensor.outer_stride + head.number * tensor.head_stride)
    pointers = first + positions.to(tl.int64)[:, None] * tensor.row_stride + head.columns
    tl.store(pointers, values, wanted[:, None] & head.real_columns)


@triton.jit
def clear_spare_rows(
    tensor: Strided, problem: Problem, head: Head, tiles: tl.tensor, rows: tl.tensor
) -> None:
    """Zeroes the packed rows past the last offset, given the `tiles` programs that a head has.

    The host cannot know how many there are, so all programs take turns at them, 16 at a time.
    """
    if problem.offsets is not None:
        turns = (tl.num_programs(0) // problem.heads).to(tl.int64)
        turn = head.sample * tiles + tl.program_id(0) % tiles
        spare = _read_offset(problem, turns // tiles, rows)
        for first in range(spare + turn * 16, rows, turns * 16):
            row = first + tl.arange(0, 16)
            store_rows(tensor, head, row - head.outer, row < rows, 0.0)


@triton.jit
def visible_keys(problem: Problem, head: Head, positions: tl.tensor) -> tl.tensor:
    visible = positions < head.keys
    if problem.key_mask is not None:
        visible = tl.load(problem.key_mask + head.sample * head.keys + positions, visible, other=0)
    return visible


@triton.jit
def key_extent(problem: Problem, head: Head, step: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where the whole steps with no hidden key end, and where the visible keys end.

    Loops need no mask before the first, and stop at the second, so right padding costs nothing.
    """
    clear = head.keys
    end = head.keys
    if problem.key_mask is not None:
        end = tl.zeros_like(end)
        for first in range(0, head.keys, 512):
            positions = first + tl.arange(0, 512)
            visible = visible_keys(problem, head, positions)
            clear = tl.minimum(clear, tl.min(tl.where(visible, head.keys, positions)))
            end = tl.maximum(end, tl.max(tl.where(visible, positions + 1, 0)))
    return clear // step * step, end


@triton.jit
def load_keys(
    problem: Problem,
    head: Head,
    k: Strided,
    v: Strided,
    first: tl.tensor,
    step: tl.constexpr,
    masked: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of K and V, and which keys are visible: unless `masked`, a constant, all."""
    positions = first + tl.arange(0, step)
    visible = visible_keys(problem, head, positions) if masked else tl.full((1,), 1, tl.int1)
    return load_rows(k, head, positions, visible), load_rows(v, head, positions, visible), visible


@triton.jit
def product(a: tl.tensor, b: tl.tensor, start: "tl.tensor | None" = None) -> tl.tensor:
    """start + a b, summed in float32. `a` is rounded to the dtype of `b`, and never to TF32."""
    return tl.dot(a.to(b.dtype), b, start, input_precision="ieee")


@triton.jit
def nonzero(total: tl.tensor) -> tl.tensor:
    """A softmax's divisor. With no keys there are only zeros to divide, and any will do."""
    return tl.where(total == 0, 1.0, total)
