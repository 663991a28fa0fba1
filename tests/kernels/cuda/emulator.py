"""Builds csrc/cuda for the host against shim/, and runs tests on it under the sanitizers."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SOURCE = ROOT / "csrc" / "cuda"
SHIM = HERE / "shim"

_SANITIZE = "-fsanitize=address,alignment,bounds,shift,signed-integer-overflow"
# The fibers change stacks behind the back of control-flow protection.
_COMMON = ("-std=c++17", "-fPIC", "-fno-strict-aliasing", "-fcf-protection=none", f"-I{SHIM}")


def _compile(source, folder, *flags):
    compiled = folder / f"{source.stem}.o"
    subprocess.run(["g++", *_COMMON, *flags, "-c", "-xc++", source, "-o", compiled], check=True)
    return compiled


def build_support(folder):
    """Everything but the kernels."""
    python = (f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}")
    bindings = _compile(SOURCE / "bindings.cpp", folder, "-fvisibility=hidden", *python)
    return [bindings, *(_compile(path, folder, "-O2") for path in sorted(SHIM.glob("*.cpp")))]


def build_module(support, folder, source=SOURCE):
    flags = ("-O1", "-g1", _SANITIZE, "-fno-sanitize-recover=all", f"-I{source}")
    kernels = _compile(source / "launch.cu", folder, *flags)
    module = folder / "_cuda.so"
    subprocess.run(["g++", "-shared", _SANITIZE, kernels, *support, "-o", module], check=True)
    return module


def _library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def run_tests(module, *arguments):
    """Runs on_shim.py in a process of its own, since AddressSanitizer must load first."""
    environment = os.environ | {
        "ADVMASK_SHIM_MODULE": str(module),
        # It looks for the C++ runtime as it starts, and Python alone has none.
        "LD_PRELOAD": f"{_library('libasan.so')} {_library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTEST_ADDOPTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    plugins = ("-p", "no:cacheprovider", "-p", "no:logging", "-p", "tests.kernels.cuda.plugin")
    # Capturing by descriptor would lose the last words of a process that a sanitizer stops.
    options = ("-q", "--tb=short", "--capture=sys", *plugins)
    return subprocess.run(
        [sys.executable, "-m", "pytest", *options, HERE / "on_shim.py", *arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
