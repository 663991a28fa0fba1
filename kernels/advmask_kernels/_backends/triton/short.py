"""Attention on samples that fit one tile, where memory traffic and launches are the whole cost."""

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
    load_rows,
    locate,
    nonzero,
    product,
    store_rows,
    visible_keys,
)


@triton.jit
def _softmax_terms(
    scores: tl.tensor, head: Head, visible: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The exponentials, and what to multiply each of their rows by."""
    logits = tl.where(visible[None, :], scores * (head.factor * LOG2_E), HIDDEN)
    weights = tl.exp2(logits - tl.maximum(tl.max(logits, 1), LOWEST)[:, None])
    return weights, 1 / nonzero(tl.sum(weights, 1))[:, None]


@attention_kernel
def short_forward(
    problem: Problem,
    queries: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    size: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """One program a head, with no loop, and its loads in flight together.

    Programs are small, so many share a multiprocessor and hide each other's waits. Neighbours are
    the heads of one sample, which lie side by side in memory.
    """
    head = locate(problem, tl.program_id(0), queries, keys, rows, size, width)
    positions = tl.arange(0, tile)
    real = positions < head.queries
    visible = visible_keys(problem, head, positions)
    clear_spare_rows(out, problem, head, 1, rows)
    if head.needed:
        q_tile = load_rows(q, head, positions, real & head.scored)
        v_tile = load_rows(v, head, positions, visible)
        # Last, because transposing it can take a barrier, which later loads would wait behind.
        k_tile = load_rows(k, head, positions, visible & head.scored)
        weights, share = _softmax_terms(product(q_tile, tl.trans(k_tile)), head, visible)
        store_rows(out, head, positions, real, product(weights, v_tile) * (share * head.gate))
    else:
        store_rows(out, head, positions, real, 0.0)


@attention_kernel
def short_backward(
    problem: Problem,
    queries: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    q: Strided,
    k: Strided,
    v: Strided,
    grad_out: Strided,
    grad_q: "Strided | None",
    grad_k: "Strided | None",
    grad_v: "Strided | None",
    grad_gates: "tl.tensor | None",
    grad_score_gates: "tl.tensor | None",
    size: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """One program a head gives all five gradients, reading and writing each element once.

    It holds whole softmax rows, so it needs nothing from the forward pass: the row term
    Σ P dP comes from registers, and its total is the gate's gradient. Gates are applied last, in
    float32, so that a tiny one loses nothing.
    """
    head = locate(problem, tl.program_id(0), queries, keys, rows, size, width)
    positions = tl.arange(0, tile)
    real = positions < head.queries
    real_keys = positions < head.keys
    visible = visible_keys(problem, head, positions)
    if grad_q is not None:
        clear_spare_rows(grad_q, problem, head, 1, rows)
        clear_spare_rows(grad_k, problem, head, 1, rows)
        clear_spare_rows(grad_v, problem, head, 1, rows)
    gate_sum = 0.0
    score_gate_sum = 0.0
    if head.needed:
        q_tile = load_rows(q, head, positions, real & head.scored)
        upstream = load_rows(grad_out, head, positions, real)
        k_tile = load_rows(k, head, positions, visible & head.scored)
        v_tile = load_rows(v, head, positions, visible)
        scores = product(q_tile, tl.trans(k_tile))
        weights, share = _softmax_terms(scores, head, visible)
        weights *= share
        grad_weights = product(upstream, tl.trans(v_tile))
        row_term = tl.sum(weights * grad_weights, 1)
        grad_logits = weights * (grad_weights - row_term[:, None])
        if grad_gates is not None:
            gate_sum = tl.sum(row_term)
        if grad_score_gates is not None:
            score_gate_sum = tl.sum(tl.sum(grad_logits * scores, 1)) * (head.gate * problem.scale)
        if grad_q is not None:
            weights = weights.to(v_tile.dtype)
            grad_logits = grad_logits.to(v_tile.dtype)
            both = head.gate * head.factor
            for_v = product(tl.trans(weights), upstream) * head.gate
            store_rows(grad_v, head, positions, real_keys, for_v)
            store_rows(grad_q, head, positions, real, product(grad_logits, k_tile) * both)
            for_k = product(tl.trans(grad_logits), q_tile) * both
            store_rows(grad_k, head, positions, real_keys, for_k)
    elif grad_q is not None:
        store_rows(grad_q, head, positions, real, 0.0)
        store_rows(grad_k, head, positions, real_keys, 0.0)
        store_rows(grad_v, head, positions, real_keys, 0.0)
    if grad_gates is not None:
        tl.store(grad_gates + head.index, gate_sum)
    if grad_score_gates is not None:
        tl.store(grad_score_gates + head.index, score_gate_sum)
