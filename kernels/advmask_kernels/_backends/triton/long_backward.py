"""The backward pass on samples longer than a tile, in two launches.

Every gradient element has one owner, so there are no atomics and results repeat bit for bit. The
price is that both launches compute the scores. Gates are applied last, in float32.
"""

import triton
import triton.language as tl

from .heads import (
    HIDDEN,
    LOG2_E,
    Head,
    Problem,
    Strided,
    attention_kernel,
    clear_spare_rows,
    key_extent,
    load_keys,
    load_rows,
    locate,
    product,
    store_rows,
    visible_keys,
)


@triton.jit
def _pair_pointers(row_pairs: tl.tensor, at: tl.tensor) -> tl.tensor:
    """A query's row term and log divisor lie side by side, so that one load fetches both."""
    return row_pairs + at[:, None] * 2 + tl.arange(0, 2)[None, :]


@triton.jit
def _walk_keys(
    problem: Problem,
    head: Head,
    q_tile: tl.tensor,
    k: Strided,
    v: Strided,
    upstream: tl.tensor,
    log_total: tl.tensor,
    row_term: tl.tensor,
    step: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """dS K, and each row's Σ dS S, before any gate. The compiler drops one that is not used."""
    for_q = tl.zeros(q_tile.shape, tl.float32)
    score_term = tl.zeros_like(row_term)
    clear, end = key_extent(problem, head, step)
    for masked in tl.static_range(2):
        for first in tl.range(
            clear if masked else 0, end if masked else clear, step, num_stages=1 if masked else None
        ):
            k_tile, v_tile, visible = load_keys(problem, head, k, v, first, step, masked)
            scores = product(q_tile, tl.trans(k_tile))
            grad_weights = product(upstream, tl.trans(v_tile))
            logits = scores * (head.factor * LOG2_E) - log_total[:, None]
            weights = tl.exp2(tl.where(visible[None, :], logits, HIDDEN))
            grad_logits = weights * (grad_weights - row_term[:, None])
            score_term += tl.sum(grad_logits * scores, 1)
            for_q = product(grad_logits, k_tile, for_q)
    return for_q, score_term


@attention_kernel
def query_backward(
    problem: Problem,
    queries: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    q: Strided,
    k: Strided,
    v: Strided,
    grad_out: Strided,
    row_pairs: tl.tensor,
    score_terms: "tl.tensor | None",
    ungated: Strided,
    log_totals: tl.tensor,
    grad_q: "Strided | None",
    size: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """One program a tile of queries, which streams K and V and keeps dQ in registers.

    It also leaves each row's share of both gate gradients. The output gate's is the softmax's row
    term, dO · O, so that gradient alone needs no Q, K or V.
    """
    tiles = tl.cdiv(queries, tile)
    head = locate(problem, tl.program_id(0) // tiles, queries, keys, rows, size, width)
    first = tl.program_id(0) % tiles * tile
    positions = first + tl.arange(0, tile)
    real = positions < head.queries
    if grad_q is not None:
        clear_spare_rows(grad_q, problem, head, tiles, rows)
    busy = head.needed & (first < head.queries)
    walks = busy & head.scored & (head.gate != 0)
    if busy:
        at = head.statistics + positions
        upstream = load_rows(grad_out, head, positions, real)
        row_term = tl.sum(load_rows(ungated, head, positions, real).to(tl.float32) * upstream, 1)
        log_total = tl.load(log_totals + at, real, other=0.0)
        if grad_q is not None or score_terms is not None:
            q_tile = load_rows(q, head, positions, real & walks)
            if walks:
                for_q, score_term = _walk_keys(
                    problem, head, q_tile, k, v, upstream, log_total, row_term, step
                )
                if grad_q is not None:
                    store_rows(grad_q, head, positions, real, for_q * (head.gate * head.factor))
                if score_terms is not None:
                    tl.store(score_terms + at, score_term, real)
        tl.store(_pair_pointers(row_pairs, at), tl.join(row_term, log_total), real[:, None])
    if grad_q is not None and not walks:
        store_rows(grad_q, head, positions, real, 0.0)


@triton.jit
def _sum_over_queries(
    terms: tl.tensor, stride: tl.constexpr, head: Head, written: tl.tensor
) -> tl.tensor:
    sums = tl.zeros((512,), tl.float32)
    for first in range(0, tl.where(written, head.queries, 0), 512):
        positions = first + tl.arange(0, 512)
        at = (head.statistics + positions) * stride
        sums += tl.load(terms + at, positions < head.queries, other=0.0)
    return tl.sum(sums)


@attention_kernel
def key_backward(
    problem: Problem,
    queries: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    q: Strided,
    k: Strided,
    v: Strided,
    grad_out: Strided,
    row_pairs: tl.tensor,
    score_terms: "tl.tensor | None",
    grad_k: "Strided | None",
    grad_v: "Strided | None",
    grad_gates: "tl.tensor | None",
    grad_score_gates: "tl.tensor | None",
    size: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """One program a tile of keys, which streams Q and dO and keeps dK and dV in registers.

    Scores are computed transposed, so that they feed the next product from registers. They need no
    mask: a padding query has dO = 0, and a hidden key spoils only its own rows, zeroed at the end.
    A head's first program also adds up the gate gradients; without dK and dV it is the only one.
    """
    tiles = 1 if grad_k is None else tl.cdiv(keys, tile)
    head = locate(problem, tl.program_id(0) // tiles, queries, keys, rows, size, width)
    first = tl.program_id(0) % tiles * tile
    is_open = head.needed & (head.gate != 0)
    if first == 0:
        if grad_gates is not None:
            tl.store(grad_gates + head.index, _sum_over_queries(row_pairs, 2, head, head.needed))
        if grad_score_gates is not None:
            total = _sum_over_queries(score_terms, 1, head, is_open & head.scored)
            tl.store(grad_score_gates + head.index, total * (head.gate * problem.scale))
    if grad_k is not None:
        clear_spare_rows(grad_k, problem, head, tiles, rows)
        clear_spare_rows(grad_v, problem, head, tiles, rows)
        own = first + tl.arange(0, tile)
        visible = visible_keys(problem, head, own) & is_open
        for_k = tl.zeros((tile, width), tl.float32)
        for_v = tl.zeros((tile, width), tl.float32)
        if tl.max(visible.to(tl.int32)) != 0:
            k_tile = load_rows(k, head, own, visible & head.scored)
            v_tile = load_rows(v, head, own, visible)
            for start in range(0, head.queries, step):
                positions = start + tl.arange(0, step)
                real = positions < head.queries
                q_tile = load_rows(q, head, positions, real & head.scored)
                upstream = load_rows(grad_out, head, positions, real)
                pairs = _pair_pointers(row_pairs, head.statistics + positions)
                row_term, log_total = tl.split(tl.load(pairs, real[:, None], other=0.0))
                scores = product(k_tile, tl.trans(q_tile))
                weights = tl.exp2(scores * (head.factor * LOG2_E) - log_total[None, :])
                for_v = product(weights, upstream, for_v)
                grad_weights = product(v_tile, tl.trans(upstream))
                for_k = product(weights * (grad_weights - row_term[None, :]), q_tile, for_k)
        for_k = tl.where(visible[:, None], for_k * (head.gate * head.factor), 0.0)
        store_rows(grad_k, head, own, own < head.keys, for_k)
        for_v = tl.where(visible[:, None], for_v * head.gate, 0.0)
        store_rows(grad_v, head, own, own < head.keys, for_v)
