"""The public attention functions."""

import torch
from torch import Tensor

from . import _backends, _ops, _validation
from ._backends import reference
from ._backends.contract import AttentionCall


def gated_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor | None = None,
    *,
    score_gates: Tensor | None = None,
    key_mask: Tensor | None = None,
    scale: float | None = None,
    zero_gate_grad: str = "exact",
    backend: str = "auto",
) -> Tensor:
    """gates · softmax(score_gates · scale · Q Kᵀ) V, for every sample and head.

    Args:
        q, k, v: [B, H, S, D]. q may have another length than k and v. The result is shaped as q.
        gates: [B, H] or [H], any real values. A head whose gate is 0 is skipped.
        score_gates: the same, on the scores. A head whose score gate is 0 gives the mean of V.
        key_mask: bool [B, S], True = attend. A sample with no keys gives zeros.
        scale: 1/√D by default.
        zero_gate_grad: "exact" computes a closed head when its gate needs a gradient; "skip"
            always skips it and gives that gradient as 0.
        backend: "auto", "reference", "cpu", "triton" or "cuda". A named one runs or raises.
    """
    q, k, v = _autocast(q), _autocast(k), _autocast(v)
    _validation.check_qkv(q, k, v, packed=False)
    if key_mask is not None:
        _validation.check_key_mask(key_mask, k)
        key_mask = key_mask.contiguous()
    longest = max(q.shape[2], k.shape[2])
    call = AttentionCall(q, k, v, gates, score_gates, key_mask, None, longest, _scale(scale, q))
    return _run(call, zero_gate_grad, backend)


def gated_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    gates: Tensor | None = None,
    *,
    score_gates: Tensor | None = None,
    scale: float | None = None,
    zero_gate_grad: str = "exact",
    backend: str = "auto",
) -> Tensor:
    """`gated_attention` on samples packed end to end.

    Args:
        q, k, v: [T, H, D].
        cu_seqlens: [B + 1] offsets from 0. Sample b is rows cu_seqlens[b] to cu_seqlens[b + 1].
            Rows past the last offset give zeros.
        max_seqlen: at least the longest sample's length.
    """
    q, k, v = _autocast(q), _autocast(k), _autocast(v)
    _validation.check_qkv(q, k, v, packed=True)
    _validation.check_offsets_layout(cu_seqlens, max_seqlen, q)
    if cu_seqlens.dtype == torch.int64:
        cu_seqlens = cu_seqlens.clamp(-1, 2**31 - 1).int()  # a bad offset must not wrap to a good
    call = AttentionCall(
        q, k, v, gates, score_gates, None, cu_seqlens.contiguous(), max_seqlen, _scale(scale, q)
    )
    return _run(call, zero_gate_grad, backend)


def _autocast(x: Tensor) -> Tensor:
    """Casts as autocast does for scaled_dot_product_attention."""
    castable = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
    if castable and x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _scale(scale: float | None, q: Tensor) -> float:
    return float(q.shape[-1] ** -0.5 if scale is None else scale)


def _needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _run(call: AttentionCall, zero_gate_grad: str, backend: str) -> Tensor:
    if zero_gate_grad not in ("exact", "skip"):
        raise ValueError(f"zero_gate_grad must be 'exact' or 'skip', not {zero_gate_grad!r}")
    exact = zero_gate_grad == "exact"
    gates = _validation.per_sample_gates("gates", call.gates, call.q, call.batch)
    score_gates = _validation.per_sample_gates("score_gates", call.score_gates, call.q, call.batch)
    call = call._replace(gates=gates, score_gates=score_gates)
    backend = _backends.choose(backend, call)
    if backend == "reference":
        if not torch.compiler.is_compiling():
            _validation.check_offset_values(call.cu_seqlens, call.max_seqlen, call.q.shape[0])
        return reference.attend(call._replace(exact_gates=exact, exact_score_gates=exact))
    call = call._replace(
        exact_gates=exact and _needs_grad(gates),
        exact_score_gates=exact and _needs_grad(score_gates),
    )
    save = any(_needs_grad(x) for x in (call.q, call.k, call.v, gates, score_gates))
    return _ops.attend(backend, save, call)
