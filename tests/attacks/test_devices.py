"""Inputs, labels and weights need not be on one device."""

import pytest
import torch
from torch import nn

from dpadv import PGD

pytestmark = pytest.mark.null_gpu


class MovesItsInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3).cuda()

    def forward(self, x):
        return self.layer(x.cuda())


@pytest.mark.parametrize("restarts", [1, 2])
@pytest.mark.parametrize(("inputs", "labels"), [("cpu", "cpu"), ("cpu", "cuda"), ("cuda", "cpu")])
def test_the_result_is_on_the_device_of_the_inputs(inputs, labels, restarts):
    x, y = torch.rand(5, 6).to(inputs), torch.zeros(5, dtype=torch.long, device=labels)
    x_adv = PGD(0.1, 0.05, 2, restarts=restarts)(MovesItsInputs(), x, y)
    assert (x_adv.device, x_adv.shape) == (x.device, x.shape)
