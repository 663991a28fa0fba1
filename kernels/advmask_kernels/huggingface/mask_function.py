"""The function that transformers calls to make a model's masks."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .model_code import attention_kind
from .name import answer_as_sdpa


def make_mask(*, mask_function: Any, attention_mask: Tensor | None = None, **sizes: Any) -> Any:
    """Models compute with their masks, so each gets the kind that it was written for: SDPA's, or
    else an additive one. Plain padding is one row, seen by every query."""
    if (config := sizes.get("config")) is not None:
        kind = attention_kind(type(config).__module__)
        if kind == "own":  # which would misread our masks
            raise ValueError(
                f"a {config.model_type} model computes attention itself, so it cannot take "
                'attn_implementation="advmask"; advmask.GatedModel can still give it gates'
            )
        if kind == "eager":
            mask = masking_utils.eager_mask(
                mask_function=mask_function, attention_mask=attention_mask, **sizes
            )
            # The kernels skip only what -inf hides.
            return None if mask is None else mask.masked_fill(mask != 0, -torch.inf)
        answer_as_sdpa(config)
    if (
        mask_function is masking_utils.bidirectional_mask_function
        and attention_mask is not None
        and attention_mask.shape == (sizes["batch_size"], sizes["kv_length"])
    ):
        queries = sizes["q_length"] if "q_length" in sizes else len(sizes["cache_position"])
        return attention_mask[:, None, None, :].expand(-1, -1, queries, -1)
    return masking_utils.sdpa_mask(
        mask_function=mask_function, attention_mask=attention_mask, **sizes
    )
