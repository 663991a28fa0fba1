"""Checks of the public arguments. Every error names the argument at fault."""

import operator

import torch
from torch import Tensor


def _check_tensor(name: str, tensor: object, q: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}, but q is on {q.device}")


def check_qkv(q: Tensor, k: Tensor, v: Tensor, *, packed: bool) -> None:
    layout, rank = ("[T, H, D]", 3) if packed else ("[B, H, S, D]", 4)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        _check_tensor(name, tensor, q)
        if tensor.dim() != rank:
            raise ValueError(f"{name} must be {layout}, not {list(tensor.shape)}")
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must be floating point, not {tensor.dtype}")
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but q is {q.dtype}")
    if k.shape[:2] != q.shape[:2] or k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k is {list(k.shape)}, which does not fit q, {list(q.shape)}: {layout}")
    if v.shape != k.shape:
        raise ValueError(f"v is {list(v.shape)}, but k is {list(k.shape)}")
    if q.shape[-1] == 0:
        raise ValueError("q has a head size of 0")


def per_sample_gates(name: str, gates: Tensor | None, q: Tensor, batch: int) -> Tensor | None:
    """Gates as contiguous [B, H], in at least float32."""
    if gates is None:
        return None
    _check_tensor(name, gates, q)
    heads = q.shape[1]
    if gates.shape != (batch, heads) and gates.shape != (heads,):
        raise ValueError(f"{name} must be [{batch}, {heads}] or [{heads}], not {list(gates.shape)}")
    if gates.is_complex():
        raise TypeError(f"{name} must be real, not {gates.dtype}")
    gates = gates.to(torch.promote_types(q.dtype, torch.float32))
    return (gates if gates.dim() == 2 else gates.expand(batch, heads)).contiguous()


def check_key_mask(key_mask: Tensor, k: Tensor) -> None:
    _check_tensor("key_mask", key_mask, k)
    if key_mask.dtype != torch.bool:
        raise TypeError(f"key_mask must be bool (True = attend), not {key_mask.dtype}")
    expected = (k.shape[0], k.shape[2])
    if key_mask.shape != expected:
        raise ValueError(f"key_mask must be {list(expected)}, not {list(key_mask.shape)}")


def check_offsets_layout(cu_seqlens: Tensor, max_seqlen: int, q: Tensor) -> None:
    _check_tensor("cu_seqlens", cu_seqlens, q)
    if cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cu_seqlens must be int32 or int64, not {cu_seqlens.dtype}")
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must be [B + 1], not {list(cu_seqlens.shape)}")
    if not isinstance(max_seqlen, int | torch.SymInt):
        raise TypeError(f"max_seqlen must be an int, not {type(max_seqlen).__name__}")
    if max_seqlen < 0:
        raise ValueError(f"max_seqlen must not be negative, but is {max_seqlen}")


def check_offset_values(cu_seqlens: Tensor | None, max_seqlen: int, total: int) -> None:
    """Only on the CPU: reading offsets back from a GPU would stall it."""
    if cu_seqlens is None or cu_seqlens.device.type != "cpu":
        return
    offsets = cu_seqlens.tolist()
    lengths = list(map(operator.sub, offsets[1:], offsets))
    if offsets[0] != 0:
        raise ValueError(f"cu_seqlens must start at 0, not {offsets[0]}")
    if min(lengths, default=0) < 0:
        raise ValueError(f"cu_seqlens decreases after index {lengths.index(min(lengths))}")
    if offsets[-1] > total:
        raise ValueError(f"cu_seqlens ends past the {total} rows of q")
    if max(lengths, default=0) > max_seqlen:
        raise ValueError(f"max_seqlen is {max_seqlen}, but a sample has {max(lengths)} rows")
