"""What a model expects of its attention. A mask function is given only a config, so this is read
from the module that holds that config's models."""

import functools
import inspect
import sys
from typing import Literal

from ..backends.tracing import constant_when_compiled


def _modeling_module(config_module: str) -> str:
    return config_module.replace(".configuration_", ".modeling_")


@constant_when_compiled
def attention_kind(config_module: str) -> Literal["own", "eager", "sdpa"]:
    """Whether the models compute attention themselves, or else whose masks they are written for."""
    name = _modeling_module(config_module)
    code = vars(sys.modules[name]) if name in sys.modules else {}
    classes = [x for x in code.values() if isinstance(x, type) and x.__module__ == name]
    looks_up = "ALL_ATTENTION_FUNCTIONS" in code
    if not looks_up and any(x.__name__.endswith("Attention") for x in classes):
        return "own"
    support = [x._supports_sdpa for x in classes if hasattr(x, "_supports_sdpa")]
    return "eager" if support and not any(support) else "sdpa"


@functools.cache
def _names_sdpa(module: str) -> bool:
    try:
        source = inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):  # as for a class from a notebook
        return True
    return '"sdpa"' in source or "'sdpa'" in source


@constant_when_compiled
def may_ask_for_sdpa(module: str) -> bool:
    """Takes the module of a model, or of its config."""
    return _names_sdpa(_modeling_module(module))
