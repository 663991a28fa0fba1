"""The forward pass on samples longer than a tile."""

import triton
import triton.language as tl

from .heads import (
    HIDDEN,
    LOG2_E,
    LOWEST,
    Head,
    Problem,
    Strided,
    attention_kernel,
    clear_spare_rows,
    key_extent,
    load_keys,
    load_rows,
    locate,
    nonzero,
    product,
    store_rows,
    visible_keys,
)


@triton.jit
def _online_softmax(
    problem: Problem, head: Head, q_tile: tl.tensor, k: Strided, v: Strided, step: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The ungated head, and log₂ of each row's divisor."""
    # With the sign moved into Q, the largest score is the largest logit, and scaling and
    # shifting a score is one fused multiply-add.
    q_tile = tl.where(head.factor < 0, -q_tile, q_tile)
    factor = tl.abs(head.factor) * LOG2_E
    top = tl.full((q_tile.shape[0],), LOWEST, tl.float32)
    total = tl.zeros_like(top)
    summed = tl.zeros(q_tile.shape, tl.float32)
    clear, end = key_extent(problem, head, step)
    for masked in tl.static_range(2):
        # The masked loop mostly runs once or never, which a pipeline would only slow.
        for first in tl.range(
            clear if masked else 0, end if masked else clear, step, num_stages=1 if masked else None
        ):
            k_tile, v_tile, visible = load_keys(problem, head, k, v, first, step, masked)
            scores = tl.where(visible[None, :], product(q_tile, tl.trans(k_tile)), HIDDEN)
            new_top = tl.maximum(top, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor - new_top[:, None])
            fade = tl.exp2(top - new_top)
            total = total * fade + tl.sum(weights, 1)
            summed = product(weights, v_tile, summed * fade[:, None])
            top = new_top
    total = nonzero(total)
    return summed * (1 / total)[:, None], top + tl.log2(total)


@triton.jit
def _mean_value(
    problem: Problem, head: Head, v: Strided, step: tl.constexpr, width: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `_online_softmax` when all logits are 0, which leaves no product to compute."""
    summed = tl.zeros((step, width), tl.float32)
    counts = tl.zeros((step,), tl.float32)
    for first in range(0, head.keys, step):
        positions = first + tl.arange(0, step)
        visible = visible_keys(problem, head, positions)
        summed += load_rows(v, head, positions, visible)
        counts += visible
    total = nonzero(tl.sum(counts))
    return tl.sum(summed, 0)[None, :] / total, tl.log2(total)


@triton.jit
def _finish(
    head: Head,
    positions: tl.tensor,
    result: tl.tensor,
    log_total: tl.tensor,
    out: Strided,
    ungated: "Strided | None",
    log_totals: "tl.tensor | None",
) -> None:
    real = positions < head.queries
    store_rows(out, head, positions, real, tl.where(head.gate == 0, 0.0, result * head.gate))
    if ungated is not None:
        store_rows(ungated, head, positions, real, result)
        tl.store(log_totals + head.statistics + positions, log_total, real)


@attention_kernel
def long_forward(
    problem: Problem,
    queries: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    ungated: "Strided | None",
    log_totals: "tl.tensor | None",
    size: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """One program a tile of queries, which streams K and V through an online softmax.

    Scores never leave registers. A head's tiles are neighbours in the grid, so all but one find
    its K and V in the L2 cache. The backward pass gets the head before its gate, because dividing
    by a small gate would not bring it back.
    """
    tiles = tl.cdiv(queries, tile)
    head = locate(problem, tl.program_id(0) // tiles, queries, keys, rows, size, width)
    clear_spare_rows(out, problem, head, tiles, rows)
    first = tl.program_id(0) % tiles * tile
    positions = first + tl.arange(0, tile)
    real = positions < head.queries
    if head.needed & (first < head.queries):
        if head.factor == 0:
            mean, log_count = _mean_value(problem, head, v, step, width)
            _finish(head, positions, mean, log_count, out, ungated, log_totals)
        else:
            q_tile = load_rows(q, head, positions, real)
            result, log_total = _online_softmax(problem, head, q_tile, k, v, step)
            _finish(head, positions, result, log_total, out, ungated, log_totals)
    else:
        store_rows(out, head, positions, real, 0.0)
