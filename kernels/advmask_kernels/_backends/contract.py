"""What every attention backend implements.

Callers validate arguments and own the output buffers; a backend writes every element of them.

- A head whose output gate is 0 gives zeros. Its Q, K and V may be uninitialised in the forward
  pass, as may the Q and K of a head whose score gate is 0: kernels must not use them.
- A sample with no keys, and packed rows past the last offset, give zeros and zero gradients.
- Offsets on a GPU are unchecked, so kernels clamp them to the tensor and to `max_seqlen`.
"""

from typing import NamedTuple, Protocol

from torch import Tensor


class AttentionCall(NamedTuple):
    """One validated call. Tensors of heads have a last stride of 1 and any other strides."""

    q: Tensor  # [B, H, Sq, D], or [T, H, D] when packed
    k: Tensor  # [B, H, Sk, D], or [T, H, D]
    v: Tensor
    gates: Tensor | None  # contiguous float32 [B, H]
    score_gates: Tensor | None
    key_mask: Tensor | None  # contiguous bool [B, Sk]; never with cu_seqlens
    cu_seqlens: Tensor | None  # contiguous int32 [B + 1]
    max_seqlen: int  # bounds the queries and the keys of every sample
    scale: float
    # A backward pass will want the true gradient of gates, or of score gates, that are 0.
    # Where False, such a head is skipped and that gradient is 0.
    exact_gates: bool = False
    exact_score_gates: bool = False

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def heads(self) -> int:
        return self.q.shape[1]


class Gradients(NamedTuple):
    """Buffers for a backward pass to fill. None is not wanted; q, k and v come all or none."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    gates: Tensor | None  # contiguous float32 [B, H]
    score_gates: Tensor | None


class Backend(Protocol):
    """A backend is a package with these functions. Importing it raises ImportError, with the
    reason, where it cannot be used."""

    def describe(self) -> str:
        """A few words for `advmask info`."""

    def unsupported(self, call: AttentionCall) -> str | None:
        """Why this call cannot run here, from devices, dtypes and shapes alone."""

    def allocate_saved(self, call: AttentionCall) -> list[Tensor]:
        """Empty tensors that `forward` fills for `backward`. Also runs on fake tensors."""

    def forward(self, call: AttentionCall, out: Tensor, saved: list[Tensor]) -> None:
        """Fill `out`, shaped as q. `saved` is empty when no backward pass will follow."""

    def backward(
        self, call: AttentionCall, saved: list[Tensor], grad_out: Tensor, grads: Gradients
    ) -> None:
        """Fill `grads`. The last stride of `grad_out` is 1; its others may be 0."""
