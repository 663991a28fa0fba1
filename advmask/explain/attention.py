"""The attention weights that the fused kernels never write out."""

from collections.abc import Iterator

from torch import Tensor

from advmask_kernels._encoder.first_token_attention import FirstTokenAttention
from advmask_kernels._encoder.self_attention import SelfAttention
from advmask_kernels._encoder.workspace import LayerGates

from ..models.classifier import GatedClassifier
from ..texts import Text


def _queries_and_keys(block: SelfAttention | FirstTokenAttention, x: Tensor) -> list[Tensor]:
    """Each [heads, tokens, size]."""
    if isinstance(block, SelfAttention):
        qkv = x.new_empty(len(x), 3 * block.width)
        block.qkv.forward(x, qkv)
        return [part.transpose(0, 1) for part in block._split(qkv)[:2]]
    q = x.new_empty(x.shape)
    block.query.forward(x, q)
    # This layer keeps no bias for its keys, which the softmax would ignore.
    return [q.unflatten(1, (len(block.key), -1)).transpose(0, 1), x @ block.key.mT]


def attention_by_layer(model: GatedClassifier, text: Text) -> Iterator[Tensor]:
    """[heads, queries, keys] of the ungated network, on the CPU."""
    run = model._start(model._tokenize([text]))
    x = run.space.embedded
    for layer in run.encoder.layers:
        with run._plain_arithmetic():
            q, k = (part.float() for part in _queries_and_keys(layer.attention, x))
            weights = (q @ k.mT * q.shape[2] ** -0.5).softmax(2)
            x = layer.forward(run.space, x, LayerGates(None, None))
        yield weights.cpu()
