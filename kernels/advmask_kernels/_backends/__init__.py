"""Finds the backends, each imported on first use, and picks one for a call."""

import functools
import importlib
import sys
from typing import NamedTuple, cast

import torch

from .contract import AttentionCall, Backend

NAMES = ("reference", "cpu", "triton", "cuda")
# Triton comes first until the CUDA kernel has been measured on a card.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}


class BackendStatus(NamedTuple):
    loaded: bool
    detail: str


@functools.cache
def _import(name: str) -> str | None:
    try:
        importlib.import_module(f"{__name__}.{name}")
    except ImportError as error:
        return str(error)
    return None


def why_missing(name: str) -> str | None:
    return _import(name)


# What torch.compiler.assume_constant_result does, less its slow import of the compiler and Triton.
why_missing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def load(name: str) -> Backend:
    if reason := why_missing(name):
        raise RuntimeError(f"backend {name!r} is not available: {reason}")
    return cast(Backend, sys.modules[f"{__name__}.{name}"])


def backend_status() -> dict[str, BackendStatus]:
    """Whether each backend loaded, with what it runs on or the reason that it did not."""
    return {
        name: BackendStatus(not why_missing(name), why_missing(name) or load(name).describe())
        for name in NAMES
    }


def check_name(requested: str) -> None:
    if requested != "auto" and requested not in NAMES:
        raise ValueError(f"backend must be 'auto' or one of {NAMES}, not {requested!r}")


def choose(requested: str, call: AttentionCall) -> str:
    """The name of the backend that runs `call`. A named backend runs it or raises."""
    check_name(requested)
    if torch._C._are_functorch_transforms_active():  # their tensors have no address to pass on
        if requested in ("auto", "reference"):
            return "reference"
        raise ValueError(f"backend {requested!r} cannot run this call: torch.func transforms it")
    if requested == "auto":
        for name in _PREFERRED.get(call.q.device.type, ()):
            if not why_missing(name) and load(name).unsupported(call) is None:
                return name
        return "reference"
    if reason := load(requested).unsupported(call):
        raise ValueError(f"backend {requested!r} cannot run this call: {reason}")
    return requested
