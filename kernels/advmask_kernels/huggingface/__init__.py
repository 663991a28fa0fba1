"""Our attention as one of transformers' own choices. Only calls import transformers."""

from .arguments import REFUSED
from .attention import attend, for_every_sample, kernel_options
from .name import attention_name

__all__ = [
    "REFUSED",
    "attend",
    "attention_name",
    "for_every_sample",
    "kernel_options",
    "register_with_transformers",
]


def register_with_transformers() -> None:
    """Lets a transformers 5 model take `attn_implementation="advmask"`.

    Such a model runs its attention on our kernels, in training and in `generate`, with any sinks
    and cap on its scores. Call this before loading the model. Further calls do nothing.
    """
    import transformers

    if int(transformers.__version__.partition(".")[0]) < 5:
        raise ImportError(
            f"register_with_transformers needs transformers 5, not {transformers.__version__}"
        )
    from .mask_function import make_mask

    if "advmask" not in transformers.AttentionInterface():
        transformers.AttentionInterface.register("advmask", attend)
        # Without a function for its masks, a model would attend to padding.
        transformers.AttentionMaskInterface.register("advmask", make_mask)
