"""The attention function that transformers calls."""

from typing import Any

import torch
from torch import Tensor, nn

from ..attention.functions import gated_attention
from .arguments import REFUSED
from .masks import options_for_layer


def kernel_options(
    module: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, given: dict[str, Any]
) -> dict[str, Any]:
    """What a layer asks of transformers' attention, as arguments of `gated_attention`."""
    options = {} if mask is None else options_for_layer(module, mask, query.shape[2], key)
    causal = given.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if mask is None and causal and query.shape[2] > 1:
        options["is_causal"] = True
    if (bias := given.get("position_bias")) is not None:
        if (mask := options.get("attn_mask")) is not None:
            bias = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
        options["attn_mask"] = bias
    options["scale"], options["dropout_p"] = given.get("scaling"), given.get("dropout") or 0.0
    options["softcap"], options["sinks"] = given.get("softcap"), given.get("s_aux")
    return options


def for_every_sample(query: Tensor, key: Tensor) -> Tensor:
    """Learned queries are shared by the batch."""
    return query if query.shape[0] == key.shape[0] else query.expand(key.shape[0], -1, -1, -1)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **given: Any,
) -> tuple[Tensor, None]:
    for name, argument in given.items():
        if argument is not None and name in REFUSED:
            raise ValueError(REFUSED[name])
    query = for_every_sample(query, key)
    options = kernel_options(module, query, key, attention_mask, given)
    heads = gated_attention(query, key, value, enable_gqa=True, **options)
    return heads.transpose(1, 2).contiguous(), None
