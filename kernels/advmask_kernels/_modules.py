"""A trainable layer over the attention functions."""

import torch
from torch import Tensor, nn

from ._attention import gated_attention


class GatedSelfAttention(nn.Module):
    """Multi-head self-attention on [B, S, embed_dim], with gates given at each call.

    `qkv` stacks the query, key and value projections as `nn.MultiheadAttention` does.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        bias: bool = True,
        zero_gate_grad: str = "exact",
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(f"num_heads ({num_heads}) must divide embed_dim ({embed_dim})")
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.zero_gate_grad, self.backend = zero_gate_grad, backend
        self.qkv = nn.Linear(embed_dim, 3 * embed_dim, bias, device, dtype)
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)

    def forward(
        self,
        x: Tensor,
        gates: Tensor | None = None,
        *,
        score_gates: Tensor | None = None,
        key_mask: Tensor | None = None,
    ) -> Tensor:
        if x.dim() != 3 or x.shape[2] != self.embed_dim:
            raise ValueError(f"x must be [B, S, {self.embed_dim}], not {list(x.shape)}")
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        heads = gated_attention(
            q,
            k,
            v,
            gates,
            score_gates=score_gates,
            key_mask=key_mask,
            zero_gate_grad=self.zero_gate_grad,
            backend=self.backend,
        )
        out: Tensor = self.out_proj(heads.transpose(1, 2).flatten(2))
        return out
