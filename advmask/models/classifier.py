"""A frozen sequence classifier whose attention heads have gates."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from advmask_kernels._encoder import EncoderRun, GatedEncoder, Packing

from .. import __version__
from ..errors import AdvmaskError
from ..texts import Text, checked_texts
from .embeddings import Embeddings
from .families import weights_of
from .loading import fingerprint, lasting_name, load_classifier
from .tokenizing import PackingTokenizer, Tokens, batch_by_tokens

_TOKEN_BUDGETS = {"cpu": 1024, "cuda": 16384}


def _device(name: str | torch.device) -> torch.device:
    if str(name).partition(":")[0] not in _TOKEN_BUDGETS:
        raise AdvmaskError(f"device must be cpu, cuda or cuda:N, not {str(name)!r}")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise AdvmaskError(f"torch finds no GPU {str(name)!r} here; use the device cpu")
    return torch.empty(0, device=device).device


class GatedClassifier:
    """Runs a Hugging Face classifier's weights, as they are now, on packed tokens.

    Args:
        device: by default where the model is.
        dtype: float32 on a CPU; on a GPU bfloat16, or float16 where the card lacks it.
        backend: as for `gated_attention`.
        token_budget: the most tokens in a batch. Memory follows it.
        max_length: where texts are cut, if sooner than the model's own limit.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        backend: str = "auto",
        token_budget: int | None = None,
        max_length: int | None = None,
    ) -> None:
        weights = weights_of(model)
        self.device = _device(model.device if device is None else device)
        if dtype is None and self.device.type == "cuda":
            dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
        self.dtype = dtype or torch.float32
        self.token_budget = (
            _TOKEN_BUDGETS[self.device.type] if token_budget is None else token_budget
        )
        if self.token_budget < 1:
            raise AdvmaskError(f"token_budget must be at least 1, not {token_budget}")
        self.name = lasting_name(model.name_or_path)
        self.fingerprint = fingerprint(weights, tokenizer)
        self.labels = [str(model.config.id2label[i]) for i in range(model.config.num_labels)]
        self.num_layers, self.num_heads = len(weights.encoder.layers), weights.encoder.heads
        self.hidden_size = weights.encoder.pooler.weight.shape[1]
        self.tokenizer = tokenizer
        self._embeddings = Embeddings(weights.embeddings, self.device, self.dtype)
        self._encoder = GatedEncoder(weights.encoder, self.device, self.dtype, backend)
        limits = weights.embeddings.max_length, tokenizer.model_max_length, max_length
        self.max_length: int = min(limit for limit in limits if limit is not None)
        self._tokenize = PackingTokenizer(tokenizer, self.max_length)

    @classmethod
    def from_pretrained(
        cls, model: Any, tokenizer: Any = None, **options: Any
    ) -> "GatedClassifier":
        """From a hub name or a folder, or from a loaded model and its tokenizer."""
        if isinstance(model, str | os.PathLike):
            model, own_tokenizer = load_classifier(os.fspath(model))
            tokenizer = own_tokenizer if tokenizer is None else tokenizer
        return cls(model, tokenizer, **options)

    def logits(
        self,
        texts: Iterable[Text],
        gates: Tensor | None = None,
        score_gates: Tensor | None = None,
        *,
        progress: bool = False,
    ) -> Tensor:
        """[B, classes], differentiable by the gates: [B, layers, heads] or [layers, heads]."""
        tokens = self._tokenize(checked_texts(texts))
        sites = [
            self._checked_gates(name, given, len(tokens))
            for name, given in (("gates", gates), ("score_gates", score_gates))
        ]
        if not tokens:
            return torch.empty(0, len(self.labels), device=self.device)

        def one_batch(indices: list[int], batch: list[Tokens]) -> list[Tensor]:
            return [self._start(batch).logits(*(None if g is None else g[indices] for g in sites))]

        return self._map_batches(tokens, one_batch, "classifying" if progress else None)[0]

    def _checked_gates(self, name: str, gates: Tensor | None, count: int) -> Tensor | None:
        if gates is None:
            return None
        gates, shape = torch.as_tensor(gates), (count, self.num_layers, self.num_heads)
        if gates.shape not in (shape, shape[1:]):
            raise AdvmaskError(f"{name} must be {list(shape)}, not {list(gates.shape)}")
        return gates.to(self.device, self._encoder.wide).expand(shape)

    @property
    def _identity(self) -> tuple[object, ...]:
        """All that results depend on, for the keys of saved work."""
        arithmetic = self.device.type, str(self.dtype), self.token_budget
        return __version__, self.fingerprint, self.labels, self.max_length, *arithmetic

    def _start(self, batch: list[Tokens]) -> EncoderRun:
        packing = Packing.of([len(tokens.ids) for tokens in batch], self.device)
        return EncoderRun(self._encoder, self._embeddings(batch), packing)

    def _map_batches(
        self,
        tokens: list[Tokens],
        work: Callable[[list[int], list[Tokens]], Sequence[Tensor]],
        progress: str | None = None,
    ) -> list[Tensor]:
        """Joins the tensors that `work` gives for each batch, in input order."""
        order, results = [], []
        with tqdm(total=len(tokens), desc=progress, unit="text", disable=not progress) as bar:
            for indices in batch_by_tokens([len(t.ids) for t in tokens], self.token_budget):
                results.append(work(indices, [tokens[index] for index in indices]))
                order += indices
                bar.update(len(indices))
        restore = torch.tensor(order, device=self.device).argsort()
        return [torch.cat(parts)[restore] for parts in zip(*results, strict=True)]
