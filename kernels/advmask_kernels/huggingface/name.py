"""Our name in a model's config."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .model_code import may_ask_for_sdpa


class AttentionName(str):
    """Models ask whether their attention is "sdpa" to learn how masks and causality behave, and
    ours behave alike, so this says yes. transformers finds our functions by its hash."""

    def __hash__(self) -> int:
        return hash("advmask")

    def __eq__(self, other: object) -> bool:
        return other in ("advmask", "sdpa")

    def __ne__(self, other: object) -> bool:
        return not self == other


_LIKE_SDPA = AttentionName("advmask")


def attention_name(parts: Iterable[nn.Module]) -> str:
    """An older torch cannot compile the look-up of `_LIKE_SDPA`, so there only the models that may
    need it get it."""
    if torch.__version__ < "2.13" and not any(may_ask_for_sdpa(type(x).__module__) for x in parts):
        return "advmask"
    return _LIKE_SDPA


def answer_as_sdpa(config: Any) -> None:
    """For a config that was given our name as a plain string."""
    if type(config._attn_implementation) is str and may_ask_for_sdpa(type(config).__module__):
        config._attn_implementation_internal = _LIKE_SDPA
