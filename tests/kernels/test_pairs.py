import pytest
import torch

from dpadv_kernels import Window, outer_products
from tests.kernels.cases import square


@pytest.mark.parametrize(
    ("a", "g", "window"),
    [
        ((2, 3, 4), (2, 4, 4), None),
        ((2, 4), (2, 4), None),
        ((2, 1, 4, 5, 5), (2, 1, 4, 5, 5), square(3)),
        ((2, 1, 3, 5, 5), (2, 1, 4, 3, 3), square(3, groups=2)),
        ((2, 4, 5, 5), (2, 4, 3, 3), square(3)),
    ],
)
def test_shapes_that_do_not_fit_are_refused(a, g, window):
    with pytest.raises(ValueError, match="expected"):
        outer_products(torch.zeros(a), torch.zeros(g), window)


@pytest.mark.parametrize(
    "fields", [((3, 3), (1,), (0, 0), (1, 1)), ((3,), (0,), (0,), (1,)), ((3,), (1,), (-1,), (1,))]
)
def test_impossible_windows_are_refused(fields):
    with pytest.raises(ValueError, match="needs"):
        Window(*fields)
