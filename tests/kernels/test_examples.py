import doctest

import pytest
import torch

import dpadv_kernels as kernels

WITH_EXAMPLES = [name for name in kernels.__all__ if ">>>" in (getattr(kernels, name).__doc__ or "")]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_docstring_s_example_runs(name):
    scope = {"torch": torch, **vars(kernels)}
    example = doctest.DocTestParser().get_doctest(getattr(kernels, name).__doc__, scope, name, None, 0)
    assert not doctest.DocTestRunner().run(example).failed
