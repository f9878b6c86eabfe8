"""The trainer's CUDA path. No values can be checked here: tests/training/test_replay.py checks them on the CPU."""

import gc
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dpadv.replay import ReplayWarning
from dpadv.training import Trainer, trainer
from dpadv_kernels import KernelMismatch, contact
from tests import null_gpu
from tests.gradients.test_cuda_path import Ops
from tests.training.helpers import SEED, before_each_batch, noise_multiplier, spy, tiny_data, tiny_recipe

pytestmark = [pytest.mark.null_gpu, pytest.mark.filterwarnings("error::dpadv.replay.ReplayWarning")]


def ramped(**changes):
    recipe = tiny_recipe(batch_size=40, attack={"steps": 3}, training_attack={"ramp": 1.0}, flip=True, ema_decay=0.9)
    return recipe.replace(**changes)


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
        Trainer(ramped(**changes), tiny_data(400), model=model or OwnNet(), out=out, seed=seed).fit()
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


def test_wrong_kernels_stop_the_run_before_anything_is_written(monkeypatch, tmp_path):
    monkeypatch.setattr(contact, "_wrong", {})
    monkeypatch.setattr(contact, "_failed_cases", lambda _: ["clip_factors"])
    with pytest.raises(KernelMismatch, match="clip_factors"):
        Trainer(tiny_recipe(), tiny_data(), out=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("strategy", ["none", "adv", "dp", "dp-adv"])
def test_no_part_of_a_run_copies_for_group_norm_or_pools_backward_in_channels_last(strategy, tmp_path):
    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.AvgPool2d(3, 1, 1), nn.Flatten(), nn.Linear(128, 3)
    recipe = tiny_recipe(strategy=strategy, epochs=1)
    run = Trainer(recipe, tiny_data(), model=nn.Sequential(*layers), out=tmp_path, cuda_graphs=False)
    with Ops() as ops, noise_multiplier(1.0):
        run.fit()
    assert {tensors[1][1] for name, tensors in ops.seen if "avg_pool2d_backward" in name} == {(128, 16, 4, 1)}
    assert not [name for name, _ in ops.seen if "group_norm" in name]


def hungry():
    """Megabytes of activations for an image of 6 by 6."""
    layers = [nn.Upsample(256), nn.Conv2d(3, 16, 1), nn.Tanh(), nn.Conv2d(16, 16, 1), nn.Tanh()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))


@pytest.fixture
def memory():
    """The device's bytes, with nothing of earlier tests left in them."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.get_device_properties(0).total_memory


LARGE = {"batch_size": 400, "multiplicity": 64, "epochs": 3}


@pytest.mark.parametrize("changes", [{}, {"strategy": "dp", "precision": "fp32"}, {"train_only": ["7"]}], ids=str)
def test_a_large_batch_takes_a_good_part_of_the_memory_and_never_runs_out(changes, memory):
    with spy(trainer, "halved") as halvings, spy(trainer, "records_per_batch") as sizes:
        _, steps = fit(hungry(), **LARGE | changes)
        assert 0.25 < torch.cuda.max_memory_allocated() / memory < 0.5
        Trainer(ramped(**LARGE | changes), tiny_data(400), model=hungry())
    assert not halvings and steps[-1].graph_launches > 1 and sizes[0][1] == sizes[1][1]


def test_a_graph_that_finds_no_room_is_made_again_at_half_the_size(memory):
    taken = torch.empty(int(0.45 * memory), dtype=torch.uint8, device="cuda")
    with spy(trainer, "halved") as halvings:
        _, steps = fit(hungry(), **LARGE)
    assert len(halvings) == 1 and steps[-1].graph_launches > 1
    del taken


def test_compiling_another_kernel_does_not_end_a_recording():
    import triton

    @triton.jit
    def _idle_kernel():
        pass

    with before_each_batch(lambda batch: batch.place[0] == 6 and _idle_kernel[(1,)]()):
        _, steps = fit(epochs=1)
    assert all(step.graph_launches for step in steps[2:])
