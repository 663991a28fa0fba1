"""Finds the backends, each imported on first use, and picks one for a call."""

import functools
import importlib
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
def _import(name: str) -> Backend | str:
    try:
        return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
    except ImportError as error:
        return str(error)


def load(name: str) -> Backend:
    backend = _import(name)
    if isinstance(backend, str):
        raise RuntimeError(f"backend {name!r} is not available: {backend}")
    return backend


def backend_status() -> dict[str, BackendStatus]:
    """Whether each backend loaded, with what it runs on or the reason that it did not."""
    found = {name: _import(name) for name in NAMES}
    return {
        name: BackendStatus(False, backend)
        if isinstance(backend, str)
        else BackendStatus(True, backend.describe())
        for name, backend in found.items()
    }


@torch.compiler.assume_constant_result
def loads(name: str) -> bool:
    return not isinstance(_import(name), str)


def check_name(requested: str) -> None:
    if requested != "auto" and requested not in NAMES:
        raise ValueError(f"backend must be 'auto' or one of {NAMES}, not {requested!r}")


def choose(requested: str, call: AttentionCall) -> str:
    """The name of the backend that runs `call`. A named backend runs it or raises."""
    check_name(requested)
    if requested == "auto":
        for name in _PREFERRED.get(call.q.device.type, ()):
            if loads(name) and load(name).unsupported(call) is None:
                return name
        return "reference"
    if reason := load(requested).unsupported(call):
        raise ValueError(f"backend {requested!r} cannot run this call: {reason}")
    return requested
