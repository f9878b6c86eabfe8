"""Algorithm 1, DP-Adv. Without an attack it is DP-SGD, and its guarantee is the same."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor, nn

from dpadv.gradients import example_gradients
from dpadv.privacy.mechanism import Mechanism
from dpadv.privacy.randomness import secret_rng
from dpadv.privacy.sampling import poisson_sample
from dpadv.training.execution import Execution
from dpadv.training.feed import Feed
from dpadv.training.hardware import memory_guard
from dpadv.training.plan import Plan
from dpadv.training.views import make_views
from dpadv_kernels import stream_state


def dp_adv(
    model: nn.Module, mechanism: Mechanism, feed: Feed, plan: Plan, execution: Execution, steps: range
) -> Iterator[int]:
    """Take the given steps, yielding each one's number once it is done.

    A record reaches the weights through its one clipped gradient and in no other way. A key is a
    function of its purpose and place, so a step that is redone draws the same sample.
    """
    secrets = feed.secrets

    def sample(step: int) -> Tensor:
        return poisson_sample(secrets.key("sample", step), plan.num_records, plan.sample_rate)

    def example_loss(views: Tensor, label: Tensor) -> Tensor:  # [1, V, C, H, W], [1]
        with execution.autocast():
            return F.cross_entropy(model(views[0]).float(), label.expand(views.shape[1]))

    def attack_and_clip(x: Tensor, y: Tensor, is_record: Tensor, radius_share: Tensor, starts: Tensor) -> None:
        views = make_views(model, x, y, plan, radius_share, starts)
        mechanism.add(example_gradients(model, example_loss, views, y), is_record)

    add = execution.replayed(attack_and_clip, model, mechanism.running_sums)
    for step, batches in feed.physical_batches(steps, sample):
        radius_share = execution.scalar(plan.radius_share_at(step))
        with memory_guard():
            for x, y, is_record, place in batches:
                with secret_rng(secrets.key("augment and drop out", *place), x.device):
                    add(x, y, is_record, radius_share, stream_state(secrets.key("attack", *place), x.device))
        mechanism.step(secrets.key("noise", step, execution.history_with(feed)))  # add noise, divide, update
        yield step
