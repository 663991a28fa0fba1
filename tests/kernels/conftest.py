import pytest
import torch

from advmask_kernels._backends.cpu import native
from tests.kernels.targets import TARGETS


@pytest.fixture(params=TARGETS, ids=str)
def target(request, monkeypatch):
    if request.param.variant:
        monkeypatch.setattr(native, "active", native.VARIANTS[request.param.variant])
    torch.manual_seed(0)
    return request.param


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan(monkeypatch):
    """An element that a kernel forgets to write must not pass as a lucky zero."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        buffer = new_empty(self, *args, **kwargs)
        return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
