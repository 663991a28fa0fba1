"""The command line: one module a command, for parsing and printing only.

Commands import torch and transformers inside `run`, so that `--help` is quick.
"""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..data.writer import visible
from ..errors import AdvmaskError
from . import attack, detect, evaluate, explain, finetune, fit, info


class _PlainText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "warning: " * (record.levelno >= logging.WARNING) + visible(record.getMessage())


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="advmask", description="Detect adversarial text from a classifier's attention heads."
    )
    parser.add_argument("--version", action="version", version=f"advmask {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (detect, fit, attack, finetune, evaluate, explain, info):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "DATASETS_VERBOSITY"):
        os.environ.setdefault(name, "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    handler, log = logging.StreamHandler(), logging.getLogger("advmask")
    handler.setFormatter(_PlainText())
    log.addHandler(handler)
    log.setLevel(logging.WARNING if getattr(args, "quiet", False) else logging.INFO)
    try:
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (AdvmaskError, OSError) as error:
        print(f"advmask: {visible(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("advmask: stopped", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
    return 0
