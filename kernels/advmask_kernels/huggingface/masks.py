"""Turns transformers' attention masks into the cheapest kernel options that hide the same keys."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary


class _Reading(NamedTuple):
    """What a mask was found to be, and by which layers of which model."""

    band: dict[str, Any] | None
    state: tuple[int, int | None]
    layers: set[int]


_readings = WeakIdKeyDictionary()  # by mask


def options_for_layer(layer: nn.Module, mask: Tensor, queries: int, key: Tensor) -> dict[str, Any]:
    """Layers share a few masks, and each is read once. A layer that meets one again has begun a
    new pass, which may find it changed in place."""

    def read_once(by_sample: Tensor) -> dict[str, Any] | None:
        state = id(getattr(layer, "config", None)), None if mask.is_inference() else mask._version
        known = _readings.get(mask)
        is_checkpoint = torch._C._current_graph_task_id() != -1  # run again, in a backward pass
        if (
            known is None
            or known.state != state
            or (id(layer) in known.layers and not is_checkpoint)
        ):
            known = _readings[mask] = _Reading(_as_band(by_sample), state, set())
        known.layers.add(id(layer))
        return None if known.band is None else dict(known.band)

    return mask_options(mask, key.shape[0], queries, key.shape[2], read_once)


def mask_options(
    mask: Tensor,
    batch: int,
    queries: int,
    keys: int,
    as_band: Callable[[Tensor], dict[str, Any] | None] | None = None,
) -> dict[str, Any]:
    """Arguments of `gated_attention` for an SDPA mask."""
    if mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[1::2] != (1, keys):
        return {"attn_mask": mask}
    if mask.shape[2] == 1 or mask.stride(2) == 0:
        return {"key_mask": mask[:, 0, 0].expand(batch, keys)}
    from transformers.utils.import_utils import is_tracing

    # Under torch.compile or graph capture, its values cannot be read.
    if is_tracing(mask) or mask.is_meta or mask.shape[2] != queries:
        return {"attn_mask": mask}
    options = (as_band or _as_band)(mask[:1, 0] if mask.stride(0) == 0 else mask[:, 0])
    if options is None:
        return {"attn_mask": mask}
    if "key_mask" in options:
        options["key_mask"] = options["key_mask"].expand(batch, keys)
    return options


def _as_band(mask: Tensor) -> dict[str, Any] | None:
    """Fits a band of diagonals and padded keys to [B, L, S], and checks every element."""
    queries, keys = mask.shape[1:]
    # Reductions over bytes are vectorised, and those over bools are not.
    as_bytes = mask.view(torch.uint8)
    key_mask, seen = as_bytes.amax(1).bool(), as_bytes.amax(0)
    query, key = (torch.arange(size, device=mask.device) for size in (queries, keys))
    is_blind, is_unused, far = seen.amax(1) == 0, ~key_mask.any(0), queries + keys
    first = (seen.argmax(1) - query).masked_fill(is_blind, far).min()
    last = (keys - 1 - seen.flip(1).argmax(1) - query).masked_fill(is_blind, -far).max()
    band = (key >= query[:, None] + first) & (key <= query[:, None] + last)
    differs = ((band & key_mask[:, None]) ^ mask).view(torch.uint8).amax()
    # A bound is needed only if it hides a key that the padding does not.
    hides_left = first > key.masked_fill(is_unused, far).min() - queries + 1
    hides_right = last < key.masked_fill(is_unused, -far).max()
    facts = torch.stack([differs, key_mask.all(), hides_left, hides_right, first, last])
    is_other, is_unpadded, bounded_left, bounded_right, lowest, highest = facts.tolist()  # one read
    if is_other:
        return None
    options: dict[str, Any] = {} if is_unpadded else {"key_mask": key_mask}
    if lowest > highest or not (bounded_left or bounded_right):  # all is padding, or no bound
        return options
    # Queries are usually the last of the keys; in a static cache, empty places follow them.
    offset = keys - queries if lowest <= keys - queries <= highest else highest
    if offset < 0:
        return None
    left, right = (
        offset - lowest if bounded_left else None,
        highest - offset if bounded_right else None,
    )
    if right == 0:
        options["is_causal"], right = True, None
    if (left, right) != (None, None):
        options["window"] = left, right
    return options | ({"query_offset": offset} if offset else {})
