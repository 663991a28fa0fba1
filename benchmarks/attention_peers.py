"""Ways to compute gated attention. Each takes q, k, v as [B, S, H, D], the layout that a
projection gives, and gates as [B, H], and returns [B, S, H, D]."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from advmask_kernels import gated_attention, gated_attention_varlen

Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def _times_gate(by_head: Callable[..., Any]) -> Attention:
    def attend(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
        heads: Tensor = by_head(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return heads.transpose(1, 2) * gates.to(q.dtype)[:, None, :, None]

    return attend


def _softmax_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


eager = _times_gate(_softmax_attention)


def _sdpa(backend: SDPBackend) -> Attention:
    def by_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v)

    return _times_gate(by_head)


def _compiled(by_head: Callable[..., Any]) -> Attention:
    torch.compiler.reset()  # or a sweep would pass the limit on recompilations and run eagerly
    return torch.compile(_times_gate(by_head), dynamic=False, fullgraph=True)


def _flex() -> Attention:
    from torch.nn.attention.flex_attention import flex_attention

    return _compiled(flex_attention)


@functools.cache
def _offsets(batch: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(batch + 1, dtype=torch.int32, device=device) * length


def _torch_varlen() -> Attention:
    from torch.nn.attention.varlen import varlen_attn

    def attend(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
        offsets, length = _offsets(*q.shape[:2], q.device), q.shape[1]
        packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        heads: Any = varlen_attn(*packed, offsets, offsets, length, length)
        return heads.view(q.shape) * gates.to(q.dtype)[:, None, :, None]

    return attend


def _flash_attn() -> Attention:
    from flash_attn import flash_attn_func

    return lambda q, k, v, gates: flash_attn_func(q, k, v) * gates.to(q.dtype)[:, None, :, None]


def _ours(backend: str) -> Attention:
    def attend(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
        by_head = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return gated_attention(*by_head, gates, zero_gate_grad="skip", backend=backend).transpose(
            1, 2
        )

    return attend


def _ours_packed(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
    packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    offsets = _offsets(*q.shape[:2], q.device)
    return gated_attention_varlen(*packed, offsets, q.shape[1], gates, zero_gate_grad="skip").view(
        q.shape
    )


IMPLEMENTATIONS: dict[str, Callable[[], Attention]] = {
    **{f"advmask-{name}": functools.partial(_ours, name) for name in ("cpu", "triton", "cuda")},
    "advmask-packed": lambda: _ours_packed,
    "eager": lambda: eager,
    "sdpa-math": lambda: _sdpa(SDPBackend.MATH),
    "sdpa-flash": lambda: _sdpa(SDPBackend.FLASH_ATTENTION),
    "sdpa-efficient": lambda: _sdpa(SDPBackend.EFFICIENT_ATTENTION),
    "sdpa-cudnn": lambda: _sdpa(SDPBackend.CUDNN_ATTENTION),
    "torch-varlen": _torch_varlen,
    "flash-attn": _flash_attn,
    "compiled-sdpa": lambda: _compiled(scaled_dot_product_attention),
    "compiled-flex": _flex,
}
