"""transformers hands unknown arguments down to attention, where they would be dropped silently."""

from collections.abc import Container
from typing import Any

from advmask_kernels.huggingface import REFUSED

from ..errors import AdvmaskError

HARMLESS = {
    *("scaling", "dropout", "is_causal", "position_bias", "softcap", "s_aux"),  # all applied
    # What only flash attention needs, since the mask says the same.
    *("sliding_window", "indices", "deterministic", "position_ids", "seq_idx", "cu_seqlens"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "max_seqlen"),
    # What is meant for other parts of a model.
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    *("use_cache", "cache_position", "position_embeddings", "hidden_states", "token_type_ids"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep"),
}


def check_arguments(given: dict[str, Any], harmless: Container[str] | None = None) -> None:
    """With `harmless`, it refuses every other argument too."""
    for name, value in given.items():
        if value is not None and name in REFUSED:
            raise AdvmaskError(REFUSED[name])
        if value is not None and harmless is not None and name not in harmless:
            raise AdvmaskError(
                f"the argument {name} reaches attention, and is not supported there. "
                "If you gave it, check its name"
            )
