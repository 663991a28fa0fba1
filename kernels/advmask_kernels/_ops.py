"""The kernels as `torch.library` operators, so that autograd and torch.compile see one node."""

from typing import Any

import torch
from torch import Tensor

from . import _backends
from ._backends.contract import AttentionCall, Gradients
from ._validation import check_offset_values

# The fields of AttentionCall, in order. Both operators end with them.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? gates, Tensor? score_gates, Tensor? key_mask, "
    "Tensor? cu_seqlens, SymInt max_seqlen, float scale, bool exact_gates, bool exact_score_gates"
)
_CALL_TENSORS = 7


def _unit_last_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _empty_heads(like: Tensor) -> Tensor:
    """Heads that came interleaved by token go back so, which makes merging them a view."""
    if like.dim() == 4 and like.stride(1) < like.stride(2):
        return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)
    return like.new_empty(like.shape)


def _kernel_call(fields: tuple[Any, ...]) -> AttentionCall:
    q, k, v = (_unit_last_stride(tensor) for tensor in fields[:3])
    return AttentionCall(q, k, v, *fields[3:])


def _forward_buffers(backend: str, save: bool, *fields: Any) -> list[Tensor]:
    call = AttentionCall(*fields)
    return [_empty_heads(call.q), *(_backends.load(backend).allocate_saved(call) if save else [])]


def _backward_buffers(
    backend: str, wanted: list[bool], grad_out: Tensor, saved: list[Tensor], *fields: Any
) -> list[Tensor]:
    return [_empty_heads(x) for x, want in zip(fields, wanted, strict=False) if want]


def _by_input(buffers: list[Tensor], wanted: list[bool]) -> Gradients:
    remaining = iter(buffers)
    return Gradients(*(next(remaining) if want else None for want in wanted))


@torch.library.custom_op(
    "advmask::attention", mutates_args=(), schema=f"(str backend, bool save, {_CALL}) -> Tensor[]"
)
def attention(backend: str, save: bool, *fields: Any) -> list[Tensor]:
    """The result, followed by whatever the backend saves for its backward pass."""
    out, *saved = _forward_buffers(backend, save, *fields)
    call = _kernel_call(fields)
    check_offset_values(call.cu_seqlens, call.max_seqlen, call.q.shape[0])
    _backends.load(backend).forward(call, out, saved)
    return [out, *saved]


@torch.library.custom_op(
    "advmask::attention_backward",
    mutates_args=(),
    schema=f"(str backend, bool[] wanted, Tensor grad_out, Tensor[] saved, {_CALL}) -> Tensor[]",
)
def attention_backward(
    backend: str, wanted: list[bool], grad_out: Tensor, saved: list[Tensor], *fields: Any
) -> list[Tensor]:
    buffers = _backward_buffers(backend, wanted, grad_out, saved, *fields)
    _backends.load(backend).backward(
        _kernel_call(fields), saved, _unit_last_stride(grad_out), _by_input(buffers, wanted)
    )
    return buffers


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.backend, _, *fields = inputs
    ctx.scalars = fields[_CALL_TENSORS:]
    ctx.save_for_backward(*fields[:_CALL_TENSORS], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_outputs: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    if grad_outputs[0] is None:
        return (None,) * len(needs)
    wanted = [any(needs[2:5])] * 3 + list(needs[5:7])
    tensors = ctx.saved_tensors
    fields, saved = (*tensors[:_CALL_TENSORS], *ctx.scalars), list(tensors[_CALL_TENSORS:])
    buffers = attention_backward(ctx.backend, wanted, grad_outputs[0], saved, *fields)
    return (None, None, *_by_input(buffers, wanted), *(None,) * (len(needs) - 7))


def _refuse_second_derivative(ctx: Any, grads: Any) -> None:
    raise RuntimeError("the attention kernels have no second derivative; use backend='reference'")


attention.register_fake(_forward_buffers)
attention.register_autograd(_differentiate, setup_context=_remember)
attention_backward.register_fake(_backward_buffers)
attention_backward.register_autograd(_refuse_second_derivative)
