"""Ordinary and adversarial training, without privacy: shuffled epochs, no clipping, no noise."""

from collections.abc import Iterator
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpadv.privacy.randomness import Secrets, secret_rng
from dpadv.privacy.sampling import secret_permutation
from dpadv.training.feed import Feed
from dpadv.training.hardware import memory_guard
from dpadv.training.plan import Plan
from dpadv.training.views import make_views
from dpadv_kernels import stream_state


def without_privacy(
    model: nn.Module, optimizer: torch.optim.Optimizer, feed: Feed, plan: Plan, secrets: Secrets, steps: range
) -> Iterator[int]:
    """Take the given steps, yielding each one's number once it is done."""

    @lru_cache(maxsize=1)
    def shuffled(epoch: int) -> tuple[Tensor, ...]:
        return secret_permutation(secrets.key("shuffle", epoch), plan.num_records).tensor_split(plan.steps_per_epoch)

    def sample(step: int) -> Tensor:
        return shuffled(step // plan.steps_per_epoch)[step % plan.steps_per_epoch]

    views_per_step = plan.recipe.multiplicity * plan.num_records / plan.steps_per_epoch
    for step, batches in feed.physical_batches(steps, sample):
        optimizer.zero_grad()
        with memory_guard():
            for x, y, place in batches:
                with secret_rng(secrets.key("augment and drop out", *place), x.device):
                    views = make_views(model, x, y, plan, step, stream_state(secrets.key("attack", *place), x.device))
                    labels = y.repeat_interleave(views.shape[1])
                    (F.cross_entropy(model(views.flatten(0, 1)), labels, reduction="sum") / views_per_step).backward()
        feed.ranks.sum_gradients(model)
        optimizer.step()
        yield step
