"""Loads from the Hugging Face hub or a folder, with errors of one line."""

import contextlib
import hashlib
import json
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from ..errors import AdvmaskError
from .families import ModelWeights, check_architecture


@contextlib.contextmanager
def explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except AdvmaskError:
        raise
    except pickle.UnpicklingError as error:
        raise AdvmaskError(
            f"the weights of {name!r} are damaged, or hold more than tensors and could run code; "
            "use a copy in safetensors"
        ) from error
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise AdvmaskError(
            f"cannot load the model {name!r}; give a Hugging Face name or a model folder ({reason})"
        ) from error


def load_config(name: str) -> Any:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "quantization_config", None):  # some quantizers fetch kernels from the hub
        raise AdvmaskError(f"{name!r} is quantized; give a model with floating-point weights")
    return config


def load_model(auto_class: Any, name: str, config: Any, **options: Any) -> Any:
    """In float32, and running no code that comes with the model or that its config points to."""
    return auto_class.from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        trust_remote_code=False,
        weights_only=True,
        use_kernels=False,
        attn_implementation=None,  # a config can name a hub repository here, which is then imported
        **options,
    )


def load_classifier(name: str) -> tuple[Any, Any]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    with explaining_failure(name):
        config = load_config(name)
        check_architecture(config)
        model, report = load_model(
            AutoModelForSequenceClassification, name, config, output_loading_info=True
        )
        if report["missing_keys"]:
            raise AdvmaskError(
                f"{name!r} is not a trained classifier: it lacks {min(report['missing_keys'])}; "
                "train one with `advmask finetune`"
            )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise AdvmaskError(f"{name!r} has no tokenizer files; save the tokenizer beside the model")
    return model, tokenizer


def lasting_name(name: str | os.PathLike[str]) -> str:
    """A name that still finds the model from another working directory."""
    return str(Path(name).resolve()) if name and Path(name).is_dir() else str(name)


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _tensors(part)


def fingerprint(weights: ModelWeights, tokenizer: Any) -> str:
    """SHA-256 of the vocabulary and the float32 weights, whatever the device or file format.

    Saved detectors hold it, so neither what goes in nor its order may change.
    """
    digest = hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode())
    for tensor in _tensors(weights):
        digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()
