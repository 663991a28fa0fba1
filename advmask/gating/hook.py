"""Puts a pass's gates into the kernels' function for transformers. Importing this registers it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from advmask_kernels import (
    choose_backend,
    gated_attention,
    record_backends,
    register_with_transformers,
)
from advmask_kernels.huggingface import attend, for_every_sample, kernel_options

from .arguments import check_arguments
from .passes import GatedPass, open_passes


def _attend_with_gates(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    advmask_pass: GatedPass | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    if advmask_pass is None or module not in advmask_pass.stacks.places:
        owners = [found for found in open_passes() if module in found.stacks.places]
        if not owners:  # the model was called directly
            check_arguments(given)
            return attend(module, query, key, value, attention_mask, **given)
        advmask_pass = owners[0]
        advmask_pass.found_on_thread = True
    check_arguments(given, advmask_pass.harmless)
    query, (stack, layer) = for_every_sample(query, key), advmask_pass.place_of(module)
    options = kernel_options(module, query, key, attention_mask, given) | advmask_pass.options
    for site in advmask_pass.sites:
        options[site] = advmask_pass.gates_for(site, stack, layer, query)
    if torch.compiler.is_compiling():
        used = [choose_backend(query, key, value, **options)]
        heads = gated_attention(query, key, value, enable_gqa=True, **options)
    else:
        with record_backends() as used:
            heads = gated_attention(query, key, value, enable_gqa=True, **options)
    advmask_pass.backends_used[stack][layer] = used[-1]
    return advmask_pass.finish(stack, layer, heads.transpose(1, 2)).contiguous(), None


register_with_transformers()
AttentionInterface.register("advmask", _attend_with_gates)
