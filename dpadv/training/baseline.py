"""Ordinary and adversarial training, without privacy: shuffled epochs, no clipping, no noise."""

from collections.abc import Iterator
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpadv.gradients import channels_last_ops
from dpadv.internals import add_each, zero_each
from dpadv.privacy.mechanism import sum_over_ranks
from dpadv.privacy.randomness import secret_rng
from dpadv.privacy.sampling import secret_permutation
from dpadv.training.execution import Execution
from dpadv.training.feed import Feed
from dpadv.training.hardware import memory_guard
from dpadv.training.plan import Plan
from dpadv.training.views import make_views
from dpadv_kernels import stream_state


def without_privacy(
    model: nn.Module, optimizer: torch.optim.Optimizer, feed: Feed, plan: Plan, execution: Execution, steps: range
) -> Iterator[int]:
    """Take the given steps, yielding each one's number once it is done."""
    secrets, params = feed.secrets, optimizer.param_groups[0]["params"]
    sums = [torch.zeros_like(param) for param in params]
    views_per_step = plan.recipe.multiplicity * plan.num_records / plan.steps_per_epoch

    @lru_cache(maxsize=1)
    def shuffled(epoch: int) -> tuple[Tensor, ...]:
        return secret_permutation(secrets.key("shuffle", epoch), plan.num_records).tensor_split(plan.steps_per_epoch)

    def sample(step: int) -> Tensor:
        return shuffled(step // plan.steps_per_epoch)[step % plan.steps_per_epoch]

    def attack_and_add(x: Tensor, y: Tensor, radius_share: Tensor, starts: Tensor) -> list[int]:
        """Add the batch's gradient to `sums`, and return the positions of the parameters that it reached."""
        views = make_views(model, x, y, plan, radius_share, starts)
        optimizer.zero_grad()
        with channels_last_ops(x):
            with execution.autocast():
                logits = model(views.flatten(0, 1)).float()
            (F.cross_entropy(logits, y.repeat_interleave(views.shape[1]), reduction="sum") / views_per_step).backward()
        reached = [i for i, param in enumerate(params) if param.grad is not None]
        add_each([sums[i] for i in reached], [params[i].grad for i in reached])
        optimizer.zero_grad()
        return reached

    add = execution.replayed(attack_and_add, model, lambda: sums)
    for step, batches in feed.physical_batches(steps, sample):
        radius_share, reached = execution.scalar(plan.radius_share_at(step)), set()
        with memory_guard():
            for x, y, _, place in batches:
                with secret_rng(secrets.key("augment and drop out", *place), x.device):
                    reached.update(add(x, y, radius_share, stream_state(secrets.key("attack", *place), x.device)))
        sum_over_ranks(sums)
        reached = reached.union(*feed.ranks.gather(reached))
        for i, param in enumerate(params):
            param.grad = sums[i] if i in reached else None
        optimizer.step()
        zero_each(sums)
        yield step
