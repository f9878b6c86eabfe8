"""Loops put together at random from row-wise and batch-wise ops: refused, or one record moves the sum by at most C."""

import random

import pytest
import torch
import torch.nn.functional as F

from dpadv import PrivacyError, per_example
from tests.dropin.setting import influence, mlp, records

# Each takes and gives [B, n].
ROW_WISE = [
    lambda t: t.tanh(),
    lambda t: t - t.mean(1, keepdim=True),
    lambda t: t / (1 + t.abs().amax(1, keepdim=True)),
    lambda t: t.T.flip(0).T,
    lambda t: t.view(len(t), 1, -1).expand(-1, 2, -1).reshape(2 * t.size(0), -1)[::2] if t.is_contiguous() else t,
    lambda t: t.cumsum(1),
    lambda t: t + t.sort(1).values,
    lambda t: torch.where(t > 0.5, t, 2 * t),
    lambda t: torch.einsum("bi,bj->bi", t, t.softmax(1)),
    lambda t: F.layer_norm(t, t.shape[1:]),
    lambda t: [t.mean().item(), 0.5 * t][1],
    per_example(lambda t: t / (1 + t.abs().max())),
]
BATCH_WISE = [
    lambda t: t - t.mean(0),
    lambda t: t / (1 + t.abs().max()),
    lambda t: t / t.detach().norm().item(),
    lambda t: t * t.softmax(0),
    lambda t: t.cumsum(0),
    lambda t: t + 0.5 * t.roll(1, 0),
    lambda t: t - t[0],
    lambda t: t.clamp(max=t.detach().quantile(0.7)),
    lambda t: t * (t > t.median(0).values),
    lambda t: (t @ t.T).softmax(1) @ t,
    lambda t: t * (len(t) / 10),
    lambda t: t - torch.as_tensor(t.detach().numpy().max(0)),
]
# Each takes [B].
MEANS = [lambda t: t.mean(), lambda t: t.sum() / len(t), lambda t: 3 * (t / t.shape[0]).sum() + 1]
NOT_MEANS = [
    lambda t: t.sum(),
    lambda t: t.mean().sqrt(),
    lambda t: t.mean() + t.var(),
    lambda t: t.logsumexp(0),
    lambda t: t[t > t.median()].mean(),
    lambda t: t.sum() / (t > 1).sum(),
]


@pytest.mark.parametrize("bound", [1e-3, 30.0])
@pytest.mark.parametrize("seed", range(40))
def test_refused_or_bounded(seed, bound):
    draw = random.Random(seed)
    before, after, (reduce,) = draw.choices(ROW_WISE, k=2), draw.choices(ROW_WISE, k=2), draw.choices(MEANS)
    where = seed % 4  # at which it couples, if at all
    if where == 1:
        reduce = draw.choice(NOT_MEANS)
    elif where:
        [before, after][where - 2].insert(draw.randrange(3), draw.choice(BATCH_WISE))

    def loop(model, x, y):
        for op in before:
            x = op(x)
        x = model(x)
        for op in after:
            x = op(x)
        return reduce(F.cross_entropy(x, y, reduction="none"))

    x, y = records(draw.randrange(5, 40)).tensors
    x[0] *= 30
    try:
        assert influence(mlp(), loop, x, y, max_grad_norm=bound) <= 1 + 1e-4
    except PrivacyError:
        assert where
