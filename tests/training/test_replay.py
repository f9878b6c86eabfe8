"""The trainer's replayed steps are its ordinary ones, and keep the privacy contract."""

import pytest
import torch
from torch import nn

from dpadv.models import build_model
from dpadv.privacy.mechanism import Mechanism
from dpadv.replay import Replayed, ReplayMismatch, op_list, replayed
from dpadv.training import algorithm, execution
from dpadv.training.batch_sizes import BatchSizes
from dpadv.training.plan import make_plan
from tests.kernels.harness import interpreter
from tests.training.helpers import (
    SEED,
    before_each_batch,
    crash_after,
    fit,
    flat,
    noise_multiplier,
    released,
    spy,
    steady_model,
    tiny_data,
    tiny_model,
    tiny_recipe,
)

pytestmark = pytest.mark.filterwarnings("error::dpadv.replay.ReplayWarning")
CHANGING = {
    "epochs": 8,
    "batch_size": 8,
    "decay_share": 0.8,
    "training_attack": {"steps": 2, "ramp": 0.9},
    "crop_padding": 1,
    "flip": True,
    "multiplicity": 2,
}


class OwnNet(nn.Module):
    """Nothing says that it keeps rows apart, so the attack runs it under vmap too."""

    def __init__(self, first=None):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.layers = first or nn.Identity(), tiny_model()

    def forward(self, x):
        return self.layers(self.first(x))


def with_sizes(monkeypatch, sizes):
    sizes = iter(sizes)
    monkeypatch.setattr(algorithm, "poisson_sample", lambda *_: torch.arange(size := next(sizes)) + size)


@pytest.fixture
def same_keys(monkeypatch):
    """Seeded runs with and without replay get different noise on purpose. This takes that away."""
    monkeypatch.setattr(execution, "step_context", lambda *_: "")


@pytest.mark.parametrize("precision", [None, "bf16", "fp32"])
@pytest.mark.parametrize("strategy", ["none", "adv", "dp", "dp-adv"])
def test_replay_changes_nothing_through_a_ramp_a_schedule_and_empty_batches(
    monkeypatch, same_keys, strategy, precision
):
    results = []
    for replay in (True, False):
        with_sizes(monkeypatch, [5, 8, 3, 7, 0, 6, 11, 1] * 3)
        with spy(op_list.OpList, "record") as recordings, noise_multiplier(1.0):
            recipe = tiny_recipe(**CHANGING).replace(strategy=strategy, precision=precision)
            results.append(fit(recipe, model=OwnNet(), seed=SEED, cuda_graphs=replay))
        assert bool(recordings) == replay
    assert torch.equal(flat(results[0].model), flat(results[1].model)) and results[0].figures == results[1].figures


def test_evaluation_is_replayed_and_gives_the_same_figures(same_keys):
    data = tiny_data()
    data = type(data)(data.test, data.train, data.classes)
    with spy(op_list.OpList, "record") as recordings, noise_multiplier(0.1):
        runs = [
            fit(tiny_recipe(epochs=20), data, model=OwnNet(), seed=SEED, physical_batch=1, cuda_graphs=replay)
            for replay in (True, False)
        ]
    assert len(recordings) == 4  # training; clean accuracy; and for robust accuracy a clean and an attacked pass
    assert runs[0].figures == runs[1].figures and runs[0].figures["robust_accuracy"] > 0


def test_a_seeded_run_resumes_to_the_same_bytes_though_it_replays_other_steps(tmp_path):
    recipe = tiny_recipe(**CHANGING)
    fit(recipe, seed=SEED, out=tmp_path / "unbroken")
    with crash_after(13):
        fit(recipe, seed=SEED, out=tmp_path / "resumed", checkpoint_seconds=0)
    fit(recipe, seed=SEED, out=tmp_path / "resumed", resume=True)
    assert torch.equal(released(tmp_path / "unbroken"), released(tmp_path / "resumed"))


def clipped_sums(recipe, model, **options):
    """Each step's sum, at fixed weights."""
    sums = []

    def step(mechanism, key):
        sums.append(torch.cat([total.flatten() for total in mechanism.running_sums()]).double())
        mechanism.discard()

    with pytest.MonkeyPatch.context() as patch, noise_multiplier(1.0):
        patch.setattr(Mechanism, "step", step)
        fit(recipe, model=model, **options)
    return torch.stack(sums)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        (OwnNet, {"strategy": "dp"}),
        (steady_model, {"strategy": "dp", "crop_padding": 1}),
        (steady_model, {"strategy": "dp-adv"}),
    ],
    ids=["dropout", "augmentation", "attack starts"],
)
def test_each_replay_draws_afresh_and_in_secret(monkeypatch, model, changes):
    monkeypatch.setattr(algorithm, "poisson_sample", lambda *_: torch.arange(8))
    sums = torch.cat([clipped_sums(tiny_recipe(epochs=4, **changes), model()) for _ in range(2)])
    assert len(sums.unique(dim=0)) == len(sums) == 24


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("model", [steady_model, lambda: build_model("wrn-16-4", (3, 6, 6), 3)], ids=["cnn", "wrn"])
def test_removing_a_record_moves_a_replayed_sum_by_at_most_the_bound(monkeypatch, model, precision):
    monkeypatch.setattr(replayed, "_LARGE", torch.inf)
    everyone, bound = torch.arange(9), 0.01
    samples = iter([everyone] * 6 + [everyone[everyone != gone] for gone in (0, 4, 8)])
    monkeypatch.setattr(algorithm, "poisson_sample", lambda *_: next(samples))
    recipe = tiny_recipe(strategy="dp", epochs=3, max_grad_norm=bound, precision=precision)
    with spy(op_list.OpList, "record") as recordings:
        sums = clipped_sums(recipe, model(), physical_batch=16 if precision == "bf16" else 3)
    moved = (sums[6:] - sums[5]).norm(dim=1) / bound
    assert recordings and moved.min() > 0.9 and moved.max() <= 1


class Standardise(nn.Module):
    def forward(self, x):  # NaN on a blank image
        return (x - x.mean((1, 2, 3), keepdim=True)) / x.std((1, 2, 3), keepdim=True)


@pytest.mark.parametrize("clipping", ["flat", "automatic"])
@pytest.mark.parametrize("padding", [None, 0.0, torch.nan, torch.inf])
def test_padding_adds_exactly_nothing_whatever_it_holds(monkeypatch, clipping, padding):
    monkeypatch.setattr(algorithm, "poisson_sample", lambda *_: torch.arange(3))
    recipe, model = tiny_recipe(strategy="dp", clipping=clipping), nn.Sequential(Standardise(), steady_model())
    usual, unpadded = clipped_sums(recipe, model), clipped_sums(recipe, model, physical_batch=3)
    with before_each_batch(lambda batch: padding is None or batch.x[3:].fill_(padding)):
        assert torch.equal(clipped_sums(recipe, model), usual)
    torch.testing.assert_close(usual.float(), unpadded.float())


def test_a_wrong_recording_stops_the_run_before_it_moves_the_weights(monkeypatch):
    monkeypatch.setattr(op_list.OpList, "record", lambda *_: lambda: None)
    monkeypatch.setattr(algorithm, "poisson_sample", lambda *_: torch.arange(8))
    with spy(Mechanism, "step") as steps, spy(Replayed, "__call__") as ordinary, pytest.raises(ReplayMismatch):
        fit(tiny_recipe(epochs=4))
    assert len(steps) == len(ordinary) == 4


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_kernels_give_the_weights_that_pytorch_gives(precision):
    recipe = tiny_recipe(strategy="dp-adv" if precision == "fp32" else "dp", precision=precision, epochs=1)
    expected = flat(fit(recipe, model=OwnNet(), seed=SEED).model)
    with interpreter() as launched:
        actual = flat(fit(recipe, model=OwnNet(), seed=SEED).model)
    assert "_step_kernel" in launched
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("batch", "limit"), [(64, 128), (512, 128), (4096, 8192), (4096, 300), (50_000, 1000)])
def test_padding_wastes_little_and_leaves_few_shapes(batch, limit):
    plan = make_plan(tiny_recipe(batch_size=batch), 50_000)
    drawn = torch.distributions.Binomial(50_000, torch.tensor(plan.sample_rate)).sample((200,)).long().tolist()
    for one_shape, most_shapes, waste in ((True, 1, 0.1 + 3 / batch**0.5), (False, 12, 0.07)):
        sizes = BatchSizes.for_run(plan, limit, 1, one_shape)
        padded = [sizes.padded(len(part)) for size in drawn for part in sizes.split(torch.arange(size))]
        assert max(padded) <= limit and len(set(padded)) <= most_shapes
        assert sum(drawn) <= sum(padded) <= (1 + waste) * sum(drawn)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("strategy", ["adv", "dp-adv"])
@pytest.mark.parametrize("model", ["tanh-cnn", "mirrored-cnn", "wrn-16-4", None])
def test_cuda_graphs_change_nothing(same_keys, model, strategy, precision):
    def weights(replay):
        recipe = tiny_recipe(**CHANGING, strategy=strategy, precision=precision, model=model or "tanh-cnn")
        return flat(fit(recipe, model=None if model else OwnNet(), seed=SEED, device="cuda", cuda_graphs=replay).model)

    torch.testing.assert_close(weights(True), weights(False))
