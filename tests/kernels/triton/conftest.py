import importlib.util

import numpy as np
import pytest
import torch

from tests.kernels.targets import TARGETS
from tests.kernels.triton.interpreter_speed import patch_once_a_launch

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    patch_once_a_launch()


@pytest.fixture(params=[target for target in TARGETS if target.backend == "triton"], ids=str)
def target(request):
    torch.manual_seed(0)
    return request.param


def _spans(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _spans(argument)
        elif isinstance(argument, torch.Tensor):
            storage = argument.untyped_storage()
            yield storage.data_ptr(), storage.data_ptr() + storage.nbytes()


class Traffic:
    """Every address that interpreted kernels touch. One outside their arguments fails the test."""

    def __init__(self):
        self.spans, self.loads = [], []

    def checked(self, pointers, mask):
        addresses = pointers.data[mask.data.astype(bool)]
        inside = [(start <= addresses) & (addresses < end) for start, end in self.spans]
        assert np.any(inside, axis=0).all(), "an access out of bounds"
        return addresses

    def was_read(self, tensor):
        """For each element of a contiguous tensor."""
        addresses = tensor.data_ptr() + np.arange(tensor.numel()) * tensor.element_size()
        return torch.from_numpy(np.isin(addresses, np.concatenate(self.loads))).view(tensor.shape)


@pytest.fixture
def traffic(monkeypatch):
    """Sees nothing on a GPU, where compute-sanitizer does this job."""
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    seen = Traffic()
    run = InterpretedFunction.run
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def watched_run(kernel, *arguments, **options):
        seen.spans = list(_spans(arguments))
        return run(kernel, *arguments, **options)

    def watched_load(builder, pointers, mask, *rest, **options):
        seen.loads.append(seen.checked(pointers, mask).astype(np.int64))
        return load(builder, pointers, mask, *rest, **options)

    def watched_store(builder, pointers, values, mask, *rest, **options):
        seen.checked(pointers, mask)
        return store(builder, pointers, values, mask, *rest, **options)

    monkeypatch.setattr(InterpretedFunction, "run", watched_run)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", watched_load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", watched_store)
    return seen
