from contextlib import contextmanager

import pytest
import torch

from tests.kernels.harness import backend_override, interpreter


@contextmanager
def fresh_tensors_hold_nan():
    """Deterministic mode fills `torch.empty` with NaN, so an output that a kernel skips cannot pass by luck."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["torch", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Run a test on the PyTorch version, on the interpreted kernel, and on a GPU."""
    backend = {"torch": backend_override("torch"), "interpreter": interpreter(), "gpu": backend_override("triton")}
    with backend[request.param], fresh_tensors_hold_nan():
        yield "cuda" if request.param == "gpu" else "cpu"
