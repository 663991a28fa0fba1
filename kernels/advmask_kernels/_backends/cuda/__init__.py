"""The CUDA kernels in csrc/cuda: float16 and bfloat16, up to 128 tokens."""

from .attention import allocate_saved, backward, describe, forward, unsupported

__all__ = ["allocate_saved", "backward", "describe", "forward", "unsupported"]
