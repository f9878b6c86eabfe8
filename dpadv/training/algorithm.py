"""Algorithm 1, DP-Adv. Without an attack it is DP-SGD, and its guarantee is the same."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor, nn

from dpadv.gradients import example_gradients
from dpadv.privacy.mechanism import Mechanism
from dpadv.privacy.randomness import Secrets, secret_rng
from dpadv.privacy.sampling import poisson_sample
from dpadv.training.feed import Feed
from dpadv.training.graphs import CudaGraphs, Replayed
from dpadv.training.hardware import memory_guard
from dpadv.training.plan import Plan
from dpadv.training.views import make_views
from dpadv_kernels import stream_state


def dp_adv(
    model: nn.Module,
    mechanism: Mechanism,
    feed: Feed,
    plan: Plan,
    secrets: Secrets,
    steps: range,
    graphs: CudaGraphs | None = None,
) -> Iterator[int]:
    """Take the given steps, yielding each one's number once it is done.

    A record reaches the weights through its one clipped gradient and in no other way. A key is a
    function of its purpose and place, so a step that is redone draws the same sample.
    """

    def sample(step: int) -> Tensor:
        return poisson_sample(secrets.key("sample", step), plan.num_records, plan.sample_rate)

    def example_loss(views: Tensor, label: Tensor) -> Tensor:  # [1, V, C, H, W], [1]
        return F.cross_entropy(model(views[0]).float(), label.expand(views.shape[1]))

    def attack_and_clip(x: Tensor, y: Tensor, starts: Tensor) -> None:
        views = make_views(model, x, y, plan, step, starts)
        mechanism.add(example_gradients(model, example_loss, views, y))

    replayed = Replayed(attack_and_clip, graphs) if graphs else attack_and_clip
    layout = (*feed.layout, graphs is not None)  # padding changes the other random draws too
    for step, batches in feed.physical_batches(steps, sample):
        add = replayed if plan.radius_share_at(step) == 1 else attack_and_clip  # a graph fixes the radius
        with memory_guard():
            for x, y, place in batches:
                with secret_rng(secrets.key("augment and drop out", *place), x.device):
                    add(x, y, stream_state(secrets.key("attack", *place), x.device))
        mechanism.step(secrets.key("noise", step, *layout))  # add noise, divide, update
        yield step
