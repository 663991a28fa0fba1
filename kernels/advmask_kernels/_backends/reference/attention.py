"""Gated attention with the whole score matrix in memory, differentiated by autograd."""

import torch
from torch import Tensor

from ..contract import AttentionCall, Gradients


def attend(call: AttentionCall) -> Tensor:
    with torch.autocast(call.q.device.type, enabled=False):
        if call.cu_seqlens is None:
            return _attend_padded(call)
        return _attend_packed(call, call.cu_seqlens.long())


def _per_head(gates: Tensor, exact: bool) -> Tensor:
    if not exact:
        gates = gates.masked_fill(gates == 0, 0)  # the same values, with no gradient at 0
    return gates[:, :, None, None]


def _attend_padded(call: AttentionCall) -> Tensor:
    wide = torch.promote_types(call.q.dtype, torch.float32)
    q, k, v = call.q.to(wide), call.k.to(wide), call.v.to(wide)
    if call.key_mask is not None:
        # Zeroed values make a sample with no keys give zeros, and keep NaN padding out.
        hidden = ~call.key_mask[:, None, :, None]
        k, v = k.masked_fill(hidden, 0), v.masked_fill(hidden, 0)
    scores = call.scale * (q @ k.mT)
    if call.score_gates is not None:
        scores = scores * _per_head(call.score_gates, call.exact_score_gates)
    if call.key_mask is not None:
        scores = scores.masked_fill(hidden.mT, torch.finfo(wide).min)
    heads = scores.softmax(-1) @ v
    if call.gates is not None:
        heads = heads * _per_head(call.gates, call.exact_gates)
    return heads.to(call.q.dtype)


def _attend_packed(call: AttentionCall, offsets: Tensor) -> Tensor:
    total = call.q.shape[0]
    rows = offsets[:-1, None] + torch.arange(call.max_seqlen, device=offsets.device)
    real = (rows < offsets[1:, None]) & (rows >= 0) & (rows < total)
    rows = rows.where(real, total)  # padding reads from, and writes to, one spare row

    def pad(packed: Tensor) -> Tensor:
        return torch.nn.functional.pad(packed, (0, 0, 0, 0, 0, 1))[rows].transpose(1, 2)

    padded = call._replace(q=pad(call.q), k=pad(call.k), v=pad(call.v), key_mask=real)
    heads = _attend_padded(padded).transpose(1, 2)
    return heads.new_zeros(total + 1, *call.q.shape[1:]).index_put((rows,), heads)[:total]


def describe() -> str:
    return "plain PyTorch; any device, dtype and size"


def unsupported(call: AttentionCall) -> str | None:
    return None


def allocate_saved(call: AttentionCall) -> list[Tensor]:
    return []


def forward(call: AttentionCall, out: Tensor, saved: list[Tensor]) -> None:
    out.copy_(attend(call))


def backward(call: AttentionCall, saved: list[Tensor], grad_out: Tensor, grads: Gradients) -> None:
    wanted = {name: grad for name, grad in grads._asdict().items() if grad is not None}
    inputs = {name: getattr(call, name) for name in wanted}
    pull_back = torch.func.vjp(lambda changed: attend(call._replace(**changed)), inputs)[1]
    for name, grad in pull_back(grad_out)[0].items():
        wanted[name].copy_(grad)
