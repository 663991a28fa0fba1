"""Head gates for a stock transformers model."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from advmask_kernels._backends import check_name

from ..errors import AdvmaskError


def _check_supported(model: Any) -> None:
    import transformers

    if int(transformers.__version__.partition(".")[0]) < 5:
        raise AdvmaskError(
            f"GatedModel needs transformers 5, but this is {transformers.__version__}; "
            "run `pip install 'transformers>=5'`, or use GatedClassifier"
        )
    kind = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        raise AdvmaskError(f"model must be a loaded transformers model, not {kind}")
    config = model.config
    sizes = (getattr(config, name, None) for name in ("num_hidden_layers", "num_attention_heads"))
    parts = (getattr(config, name, None) is not None for name in config.sub_configs)
    unsupported = {
        "cross-attention": config.is_encoder_decoder
        or getattr(config, "add_cross_attention", False),
        "several parts; gate the one that you need": any(parts),
        "no single count of layers and heads": not all(isinstance(size, int) for size in sizes),
        "attention of its own, which transformers cannot replace": not (
            model._supports_sdpa and model._can_set_attn_implementation()
        ),
    }
    for feature, present in unsupported.items():
        if present:
            raise AdvmaskError(f"{kind} is not supported: it has {feature}")


class GatedModel(nn.Module):
    """Gives a transformers 5 model differentiable head gates, until `remove` or a `with` ends.

    Call it as you would the model, adding `gates` or `score_gates`: [B, layers, heads] or
    [layers, heads]. The model is shared, not copied; only its choice of attention changes.

    Args:
        backend: as for `gated_attention`. With "auto", what the kernels lack (causal and custom
            masks, attention dropout) runs gated on PyTorch's attention; a named backend raises.
    """

    def __init__(self, model: Any, *, backend: str = "auto") -> None:
        super().__init__()
        _check_supported(model)
        check_name(backend)
        from . import hook

        config = model.config
        self.model, self._backend, self.training = model, backend, model.training
        self.num_layers: int = config.num_hidden_layers * getattr(config, "inner_group_num", 1)
        self.num_heads: int = config.num_attention_heads
        self._replaced: str | None = config._attn_implementation
        model.set_attn_implementation(hook.NAME)

    def forward(
        self,
        *args: Any,
        gates: Tensor | None = None,
        score_gates: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        from . import hook

        config = self.model.config
        if self._replaced is None or config._attn_implementation != hook.NAME:
            raise AdvmaskError("the gates were removed from this model; make a new GatedModel")
        if kwargs.get("output_attentions", config.output_attentions):
            raise AdvmaskError("output_attentions is not supported: the kernels keep no weights")
        gates, score_gates = (g if g is None else torch.as_tensor(g) for g in (gates, score_gates))
        shape = self.num_layers, self.num_heads
        this_pass = hook.GatedPass(gates, score_gates, shape, self._backend)
        return this_pass.run(self.model, args, kwargs)

    def remove(self) -> None:
        """Gives the model back the attention that it had."""
        if self._replaced is not None:
            self.model.set_attn_implementation(self._replaced)
            self._replaced = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
