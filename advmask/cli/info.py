"""Show versions, and which attention backends loaded."""

import platform
from argparse import ArgumentParser, Namespace
from importlib.metadata import version

from .. import __version__


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run(args: Namespace) -> None:
    import torch

    from advmask_kernels import backend_status

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print(f"advmask {__version__}, Python {platform.python_version()}, {platform.machine()}")
    print(f"torch {torch.__version__}, transformers {version('transformers')}")
    print(f"GPUs: {', '.join(gpus) or 'none'}\n\nBackends:")
    for name, (loaded, detail) in backend_status().items():
        print(f"  {name:<10} {'loaded' if loaded else 'not loaded':<11} {detail}")
