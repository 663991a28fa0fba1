"""Puts the host build in the place of advmask_kernels._cuda, before anything can import that."""

import enum
import importlib.util
import os
import sys

MODULE_PATH = os.environ["ADVMASK_SHIM_MODULE"]
FIRST_STREAM = 1000


class Gpu(enum.IntEnum):
    """The devices in shim/runtime.cpp. The first is the current one."""

    T4 = 0
    A100 = 1
    RTX_4090 = 2
    H100 = 3
    ABSENT = 4


_spec = importlib.util.spec_from_file_location("advmask_kernels._cuda", MODULE_PATH)
sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_spec.name])
