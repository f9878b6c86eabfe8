"""Algorithm 1, DP-Adv. Without an attack it is DP-SGD, and its guarantee is the same."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor, nn

from dpadv.gradients import example_gradients
from dpadv.privacy.mechanism import Mechanism
from dpadv.privacy.randomness import Secrets, secret_rng
from dpadv.privacy.sampling import poisson_sample
from dpadv.training.feed import Feed
from dpadv.training.hardware import memory_guard
from dpadv.training.plan import Plan
from dpadv.training.views import make_views


def dp_adv(
    model: nn.Module, mechanism: Mechanism, feed: Feed, plan: Plan, secrets: Secrets, steps: range
) -> Iterator[int]:
    """Take the given steps, yielding each one's number once it is done.

    A record reaches the weights through its one clipped gradient and in no other way. A key is a
    function of its purpose and place, so a step that is redone draws the same sample.
    """

    def sample(step: int) -> Tensor:
        return poisson_sample(secrets.key("sample", step), plan.num_records, plan.sample_rate)

    def example_loss(views: Tensor, label: Tensor) -> Tensor:  # [1, V, C, H, W], [1]
        return F.cross_entropy(model(views[0]).float(), label.expand(views.shape[1]))

    for step, batches in feed.physical_batches(steps, sample):
        with memory_guard():
            for x, y, place in batches:
                with secret_rng(secrets.key("augment and drop out", *place), x.device):
                    views = make_views(model, x, y, plan, step, secrets.key("attack", *place))  # attack
                    mechanism.add(example_gradients(model, example_loss, views, y))  # clip
        mechanism.step(secrets.key("noise", step, *feed.layout))  # add noise, step
        yield step
