"""The C++ kernels in csrc/cpu: float32, any head size."""

from .attention import allocate_saved, backward, describe, forward, unsupported

__all__ = ["allocate_saved", "backward", "describe", "forward", "unsupported"]
