"""The trainer's CUDA path. No values can be checked here: tests/training/test_replay.py checks them on the CPU."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dpadv.replay import ReplayWarning
from dpadv.training import Trainer, trainer
from tests import null_gpu
from tests.training.helpers import SEED, before_each_batch, noise_multiplier, tiny_data, tiny_recipe

pytestmark = [pytest.mark.null_gpu, pytest.mark.filterwarnings("error::dpadv.replay.ReplayWarning")]
RAMPED = {"batch_size": 40, "attack": {"steps": 3}, "training_attack": {"ramp": 1.0}, "flip": True, "ema_decay": 0.9}


class OwnNet(nn.Module):
    def __init__(self, extra=lambda x: x):
        super().__init__()
        self.conv, self.norm, self.head, self.extra = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Linear(32, 3), extra

    def forward(self, x):
        x = F.avg_pool2d(F.silu(self.norm(self.conv(self.extra(x)))), 2)
        return self.head(F.dropout(x.flatten(1), 0.1, self.training))


def fit(model=None, out=None, seed=None, **changes):
    """The counts of the whole run, and of each step."""
    steps, finish = [], trainer.TrainingState.finish_step
    with pytest.MonkeyPatch.context() as patch, noise_multiplier(1.0), null_gpu.counts() as whole:
        patch.setattr(
            trainer.TrainingState, "finish_step", lambda state: (finish(state), steps.append(null_gpu.total()))
        )
        Trainer(tiny_recipe(**RAMPED | changes), tiny_data(400), model=model or OwnNet(), out=out, seed=seed).fit()
    return whole, [after - before for before, after in itertools.pairwise(steps)]


@pytest.mark.parametrize("strategy", ["none", "adv", "dp", "dp-adv"])
def test_a_steady_step_of_an_own_model_is_one_graph_and_no_sync(strategy):
    _, steps = fit(strategy=strategy, epochs=1)
    for step in steps[2:]:
        assert step.graph_launches in (1, 2) and step.syncs == step.graph_captures == 0
        assert step.launches <= 15 * step.graph_launches


def test_most_of_a_ramped_run_comes_from_graphs(tmp_path):
    whole, _ = fit(epochs=10, out=tmp_path)
    assert whole.share_from_graphs > 0.8


@pytest.mark.parametrize(("precision", "dtype"), [(None, torch.bfloat16), ("fp32", torch.float32)])
def test_every_physical_batch_has_one_size_and_the_recipes_precision(precision, dtype):
    model, batches, dtypes = OwnNet(), [], set()
    model.conv.register_forward_hook(lambda layer, _, out: dtypes.add(out.dtype) if layer.training else None)
    with before_each_batch(batches.append):
        fit(model, precision=precision)
    assert len({len(batch.x) for batch in batches}) == 1 and dtypes == {dtype}


ON_THE_CPU = torch.tensor(2.0)
UNRECORDABLE = {
    "branch": (lambda x: x if x.sum() > 0 else -x, "values"),
    "random in Python": (lambda x: x * random.random(), "random.random"),
    "random on the CPU": (lambda x: x * torch.rand(()), "draws them there|values"),
    "tensor on the CPU": (lambda x: x * ON_THE_CPU, "kept on the CPU"),
    "copy from the host": (lambda x: x * torch.tensor([2.0], device=x.device), "captur"),
    "broken capture": (lambda x: (torch.cuda.synchronize(), x)[1], "captur"),
}


@pytest.mark.filterwarnings("ignore::dpadv.gradients.SlowPathWarning")
@pytest.mark.parametrize("name", UNRECORDABLE)
@pytest.mark.parametrize("strategy", ["none", "dp-adv"])
def test_a_step_that_cannot_be_captured_goes_on_in_the_ordinary_way_and_says_so(name, strategy):
    extra, cause = UNRECORDABLE[name]
    stream = torch.cuda.current_stream()
    with pytest.warns(ReplayWarning, match=cause):
        _, steps = fit(OwnNet(extra), strategy=strategy, epochs=1)
    assert len(steps) == 9 and all(step.launches > 30 and not step.graph_launches for step in steps)
    assert torch.cuda.current_stream() == stream and fit(epochs=1)[1][-1].graph_launches


def test_a_change_to_the_model_is_captured_afresh():
    model = OwnNet()
    with before_each_batch(lambda batch: batch.place[:3] == (8, 0, 0) and setattr(model, "extra", torch.sin)):
        _, steps = fit(model, strategy="dp")
    assert steps[6].graph_launches and not steps[7].graph_launches and steps[-1].graph_kernels
    assert steps[-1].graph_kernels / steps[-1].graph_launches == steps[6].graph_kernels / steps[6].graph_launches + 1


def test_each_replay_runs_under_a_fresh_secret_seed(monkeypatch):
    seeds, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (seeds.append(torch.cuda.initial_seed()), replay(g)))
    for _ in range(2):
        torch.manual_seed(0)
        fit(strategy="dp", epochs=1)
    secret = [seed for seed in seeds if seed != 1]  # 1 is the seed of the check on made-up inputs
    assert len(set(secret)) == len(secret) >= 16 and min(secret) > 2**32


def test_a_seeded_run_asks_for_repeatable_kernels_everywhere(monkeypatch):
    def switches():
        return torch.are_deterministic_algorithms_enabled(), cudnn.deterministic, cudnn.benchmark

    cudnn, seen = torch.backends.cudnn, set()
    monkeypatch.setattr(cudnn, "benchmark", True)
    with before_each_batch(lambda _: seen.add(switches())):
        _, steps = fit(seed=SEED, epochs=1)
    assert seen == {(True, True, False)} and switches() == (False, False, True)
    assert steps[-1].graph_launches and not steps[-1].syncs
