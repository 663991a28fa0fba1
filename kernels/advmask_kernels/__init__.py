"""Gated multi-head attention. Depends on torch alone."""

from ._attention import gated_attention, gated_attention_varlen
from ._backends import backend_status
from ._modules import GatedSelfAttention

__all__ = ["GatedSelfAttention", "backend_status", "gated_attention", "gated_attention_varlen"]
