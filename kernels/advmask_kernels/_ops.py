"""The kernels as `torch.library` operators, so that autograd and torch.compile see one node."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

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
        _, heads, rows, size = like.shape
        return like.new_empty_strided(like.shape, (rows * heads * size, size, heads * size, 1))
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


def _forward(backend: str, save: bool, *fields: Any) -> list[Tensor]:
    """The result, followed by whatever the backend saves for its backward pass."""
    out, *saved = _forward_buffers(backend, save, *fields)
    call = _kernel_call(fields)
    check_offset_values(call.cu_seqlens, call.max_seqlen, call.q.shape[0])
    _backends.load(backend).forward(call, out, saved)
    return [out, *saved]


def _backward(
    backend: str, wanted: list[bool], grad_out: Tensor, saved: list[Tensor], *fields: Any
) -> list[Tensor]:
    buffers = _backward_buffers(backend, wanted, grad_out, saved, *fields)
    _backends.load(backend).backward(
        _kernel_call(fields), saved, _unit_last_stride(grad_out), _by_input(buffers, wanted)
    )
    return buffers


attention = torch.library.custom_op(
    "advmask::attention",
    _forward,
    mutates_args=(),
    schema=f"(str backend, bool save, {_CALL}) -> Tensor[]",
)
attention_backward = torch.library.custom_op(
    "advmask::attention_backward",
    _backward,
    mutates_args=(),
    schema=f"(str backend, bool[] wanted, Tensor grad_out, Tensor[] saved, {_CALL}) -> Tensor[]",
)


def _is_traced(tensor: Tensor) -> bool:
    """Whether something, such as the compiler or a fake tensor, needs to see the operator."""
    return (
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.backend, _, *fields = inputs
    ctx.scalars = fields[_CALL_TENSORS:]
    ctx.save_for_backward(*fields[:_CALL_TENSORS], *output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_outputs: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    needs, grad_out = ctx.needs_input_grad, grad_outputs[0]
    if grad_out is None:
        return (None,) * len(needs)
    wanted = [any(needs[2:5])] * 3 + list(needs[5:7])
    tensors = ctx.saved_tensors
    fields, saved = (*tensors[:_CALL_TENSORS], *ctx.scalars), list(tensors[_CALL_TENSORS:])
    # With create_graph=True, the operator is what refuses a second derivative.
    run = attention_backward if torch.is_grad_enabled() or _is_traced(grad_out) else _backward
    buffers = run(ctx.backend, wanted, grad_out, saved, *fields)
    return (None, None, *_by_input(buffers, wanted), *(None,) * (len(needs) - 7))


def _refuse_second_derivative(ctx: Any, grads: Any) -> None:
    raise RuntimeError("the attention kernels have no second derivative; use backend='reference'")


attention.register_fake(_forward_buffers)
attention.register_autograd(_differentiate, setup_context=_remember)
attention_backward.register_fake(_backward_buffers)
attention_backward.register_autograd(_refuse_second_derivative)


class _Eager(torch.autograd.Function):
    """The operator without its dispatch, which takes longer than a short call's kernels."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _forward(*inputs)
        _remember(ctx, inputs, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, [grad_out])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise RuntimeError("the attention kernels have no forward mode; use backend='reference'")


def attend(backend: str, save: bool, call: AttentionCall) -> Tensor:
    traced = _is_traced(call.q)
    out: Tensor = (
        attention(backend, save, *call)[0] if traced else _Eager.apply(backend, save, *call)
    )
    return out
