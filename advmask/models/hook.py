"""The attention and mask functions that `GatedModel` runs on. Importing this registers them."""

import threading
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from advmask_kernels import gated_attention

from ..errors import AdvmaskError

NAME = "advmask"
# transformers hands unknown arguments down to attention, where they would be dropped in silence.
_REFUSED = {
    "gates": "gates go to the GatedModel, not to the model inside it",
    "score_gates": "score_gates go to the GatedModel, not to the model inside it",
    "head_mask": "transformers 5 ignores head_mask; give it to the GatedModel as gates",
    "softcap": "attention with soft-capped scores (softcap) is not supported",
    "s_aux": "attention with sinks (s_aux) is not supported",
}
_thread = threading.local()


def _check_options(options: dict[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if options.get(name) is not None:
            raise AdvmaskError(reason)


class GatedPass:
    """One forward pass's gates.

    It travels down as an argument, which gradient checkpointing keeps for its second run. Where a
    model drops unknown arguments on the way, attention finds it on the thread.
    """

    def __init__(
        self, gates: Tensor | None, score_gates: Tensor | None, shape: tuple[int, int], backend: str
    ) -> None:
        self._sites = {"gates": gates, "score_gates": score_gates}
        self._layers, self._heads = shape
        self.backend = backend
        self._called: list[nn.Module] = []
        self._finished = self.dropped = False

    def _layer_of(self, module: nn.Module) -> int:
        """Layers count by call, since ALBERT's share one module."""
        if not self._finished:
            self._called.append(module)
            return len(self._called) - 1
        # Gradient checkpointing is running the layer again.
        if self._called.count(module) != 1:
            raise AdvmaskError("gradient checkpointing of a shared layer is not supported")
        return self._called.index(module)

    def gates_for(self, module: nn.Module, query: Tensor) -> list[Tensor | None]:
        layer, (batch, heads) = self._layer_of(module), query.shape[:2]
        if layer >= self._layers:
            raise self._unsupported("it runs attention more often than that")
        if heads != self._heads:
            raise self._unsupported(f"layer {layer} has {heads} heads")
        shape = batch, self._layers, heads
        for name, gates in self._sites.items():
            if gates is not None and gates.shape != shape and gates.shape != shape[1:]:
                raise AdvmaskError(
                    f"{name} must be {list(shape)} or {list(shape[1:])}, not {list(gates.shape)}"
                )
        return [
            None if gates is None else gates[..., layer, :].to(query.device)
            for gates in self._sites.values()
        ]

    def run(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _check_options(kwargs)
        outer, _thread.running = getattr(_thread, "running", None), self
        try:
            output = model(*args, advmask_pass=self, **kwargs)
        finally:
            _thread.running, self._finished = outer, True
        if len(self._called) != self._layers:
            raise self._unsupported(f"the gates reached {len(self._called)} layers")
        if self.dropped and any(
            part.training and getattr(part, "gradient_checkpointing", False)
            for part in model.modules()
        ):
            raise AdvmaskError("this model would lose its gates under gradient checkpointing")
        return output

    def _unsupported(self, finding: str) -> AdvmaskError:
        stated = f"its config has {self._layers} layers of {self._heads} heads"
        return AdvmaskError(f"this model is not supported: {stated}, but {finding}")


def _make_mask(*, mask_function: Any, attention_mask: Tensor | None = None, **sizes: Any) -> Any:
    """Plain padding as [B, 1, 1, S], which the kernel takes. Any other mask as for SDPA."""
    if (
        mask_function is masking_utils.bidirectional_mask_function
        and attention_mask is not None
        and attention_mask.shape == (sizes["batch_size"], sizes["kv_length"])
    ):
        return attention_mask[:, None, None, :]
    return masking_utils.sdpa_mask(
        mask_function=mask_function, attention_mask=attention_mask, **sizes
    )


def _beyond_the_kernel(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> str | None:
    causal = options.get("is_causal")
    if getattr(module, "is_causal", True) if causal is None else causal:
        return "causal attention"
    if mask is not None and (mask.dtype != torch.bool or mask.shape != (len(k), 1, 1, k.shape[2])):
        return "a mask other than padding"
    if options.get("dropout"):
        return "attention dropout"
    if options.get("position_bias") is not None:
        return "a position bias"
    if k.shape[:2] != q.shape[:2] or v.shape != k.shape:
        return "keys or values shaped unlike the queries"
    return None


def _scaled(heads: Tensor, gates: Tensor | None) -> Tensor:
    return heads if gates is None else (heads * gates[..., None, None]).to(heads.dtype)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    advmask_pass: GatedPass | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    _check_options(options)
    if advmask_pass is None:
        advmask_pass = getattr(_thread, "running", None)
        if advmask_pass is None:  # the model was called directly
            return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
        advmask_pass.dropped = True
    gates, score_gates = advmask_pass.gates_for(module, query)
    backend = advmask_pass.backend
    if feature := _beyond_the_kernel(module, query, key, value, attention_mask, options):
        if backend != "auto":
            raise AdvmaskError(f"backend {backend!r} cannot run {feature}; use backend='auto'")
        # Scaling a head's queries scales its scores.
        query = _scaled(query, score_gates)
        out, _ = sdpa_attention_forward(module, query, key, value, attention_mask, **options)
        heads = _scaled(out.transpose(1, 2), gates)
    else:
        heads = gated_attention(
            query,
            key,
            value,
            gates,
            score_gates=score_gates,
            key_mask=None if attention_mask is None else attention_mask[:, 0, 0],
            scale=options.get("scaling"),
            backend=backend,
        )
    return heads.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _make_mask)  # without one, padding is attended to
