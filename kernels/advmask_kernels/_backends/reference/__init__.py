"""Plain PyTorch, for any device and dtype: the definition that the kernels are tested against."""

from .attention import allocate_saved, attend, backward, describe, forward, unsupported

__all__ = ["allocate_saved", "attend", "backward", "describe", "forward", "unsupported"]
