import pytest
import torch
from hypothesis import settings

from tests import null_gpu

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")

# The tensors are tiny and the workers share the cores: more threads only spin.
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    real = torch.cuda.is_available() and not null_gpu.LOADED
    for item in items:
        if item.get_closest_marker("gpu") and not real:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    if not null_gpu.LOADED:  # tests/null_gpu/test_launch.py runs them
        items[:] = [item for item in items if not item.get_closest_marker("null_gpu")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
