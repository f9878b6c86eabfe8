"""The privacy contract, clause by clause, as the trainer keeps it."""

import copy
import itertools
import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import nn

from dpadv import PrivacyError
from dpadv.privacy.accounting import compute_epsilon
from dpadv.privacy.mechanism import Mechanism
from dpadv.privacy.randomness import Secrets
from dpadv.training import Trainer, algorithm, progress
from dpadv.training.plan import make_plan
from dpadv.training.views import make_views
from dpadv_kernels import stream_state
from tests.training.helpers import (
    SEED,
    before_each_batch,
    contents,
    fit,
    flat,
    noise_multiplier,
    spy,
    steady_model,
    tiny_data,
    tiny_recipe,
)

PLAIN_STEPS = {"momentum": 0.0, "decay_share": 0.0, "learning_rate": 1.0, "epochs": 1}
AUGMENTED = {"crop_padding": 1, "flip": True, "multiplicity": 3}


def test_a_records_views_depend_on_no_other_record():
    model, data = steady_model(), tiny_data()
    plan = make_plan(tiny_recipe(**AUGMENTED, attack={"steps": 3}), 24)

    def views(rows):
        torch.manual_seed(0)
        return make_views(
            model, data.train.images(rows), data.train.labels[rows], plan, 1.0, stream_state(bytes(32), "cpu")
        )

    first, second = views([0, 1, 2]), views([5, 1, 9])
    assert torch.equal(first[1], second[1]) and not torch.equal(first[0], second[0])


@pytest.mark.parametrize("clipping", ["flat", "automatic"])
def test_views_are_averaged_then_clipped_once_and_divided_by_the_expected_size(clipping, monkeypatch):
    monkeypatch.setattr(algorithm, "poisson_sample", lambda *_: torch.arange(13))
    model, bound = steady_model(), 1.8
    oracle = copy.deepcopy(model).double()
    recipe = tiny_recipe(**PLAIN_STEPS, **AUGMENTED, batch_size=18, max_grad_norm=bound, clipping=clipping)
    with noise_multiplier(0.0), spy(algorithm, "make_views") as calls:
        fit(recipe, model=model, seed=SEED, physical_batch=5, cuda_graphs=False)

    gradients = []
    for (_, _, labels, *_), batch in calls:
        for views, label in zip(batch, labels, strict=True):
            loss = F.cross_entropy(oracle(views.double()), label.expand(3))
            gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, oracle.parameters())]))
    gradients = torch.stack(gradients[:13])  # the rest is padding
    norms = gradients.norm(dim=1, keepdim=True)
    assert len(gradients) == 13 and (norms > bound).any() and (norms < bound).any()
    factors = (bound / norms).clamp(max=1) if clipping == "flat" else bound / (norms + 0.01)
    torch.testing.assert_close(
        flat(model).double(), flat(oracle) - (factors * gradients).sum(0) / 18, atol=1e-5, rtol=0
    )


def test_a_record_with_no_finite_gradient_adds_nothing():
    class Logarithm(nn.Module):
        def forward(self, x):
            return x.log()

    def trained(data):
        model = nn.Sequential(Logarithm(), steady_model())
        start = flat(model)
        with noise_multiplier(0.0):
            fit(tiny_recipe(**PLAIN_STEPS, strategy="dp", batch_size=len(data.train)), data, model=model)
        return (flat(model) - start) * len(data.train)

    data = tiny_data()
    data.train.store.clamp_(min=1)[0] = 0
    torch.testing.assert_close(trained(data), trained(replace(data, train=data.train.subset(slice(1, None)))))


def test_batches_are_poisson_and_an_empty_one_is_a_noised_counted_step():
    recipe = tiny_recipe(strategy="dp", batch_size=1, epochs=12)
    batches = []
    with (
        spy(algorithm, "poisson_sample") as samples,
        spy(Mechanism, "step") as steps,
        before_each_batch(batches.append),
    ):
        figures = fit(recipe, seed=SEED).figures
    sizes = np.array([len(sample) for _, sample in samples])
    assert abs(sizes.mean() - 1) < 0.2 and abs(sizes.var() - 23 / 24) < 0.3 and (sizes == 0).sum() > 70
    assert sum(batch.is_record.sum() for batch in batches) == sizes.sum()
    assert len(steps) == len(sizes) == figures["steps"] == 288 and {args[2] for args, _ in samples} == {1 / 24}
    used = steps[0][0][0].noise_multiplier
    spent = compute_epsilon(noise_multiplier=used, sample_rate=1 / 24, steps=288, delta=1e-5)
    assert (figures["noise_multiplier"], figures["epsilon"]) == (used, spent) and 1.99 < spent <= 2


def wide_model():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return nn.Sequential(nn.Flatten(), nn.Linear(108, 100), nn.Linear(100, 3))


def noise_of(data=None, model=None, sigma=1e3, seed=None, physical_batch=None, cuda_graphs=True, **changes):
    """The noise of a one-step run in units of σC. At this σ it drowns the gradient."""
    model = model or wide_model()
    start = flat(model)
    recipe = tiny_recipe(**PLAIN_STEPS, batch_size=18, max_grad_norm=1e-3).replace(**changes)
    with noise_multiplier(sigma):
        fit(recipe, data, model=model, seed=seed, physical_batch=physical_batch, cuda_graphs=cuda_graphs)
    return (start - flat(model)) * 18 / (sigma * 1e-3)


def test_the_noise_is_sigma_times_the_bound():
    assert noise_of(seed=SEED).std() == pytest.approx(1, abs=0.03)


class Noting(nn.Module):
    """Notes a draw from each global generator whenever it runs in training mode."""

    def __init__(self):
        super().__init__()
        self.inner, self.draws = steady_model(), []

    def forward(self, x):
        if self.training:
            self.draws.append((torch.get_rng_state().numpy().tobytes(), np.random.random(), random.random()))
        return self.inner(x)


def test_public_seeds_fix_nothing_that_is_secret():
    secrets = []
    for _ in range(2):
        model = Noting()
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        before = torch.get_rng_state()
        with (
            noise_multiplier(1.0),
            spy(algorithm, "poisson_sample") as samples,
            spy(algorithm, "make_views") as views,
            spy(algorithm, "stream_state") as starts,
            spy(Mechanism, "step") as steps,
        ):
            fit(tiny_recipe(**AUGMENTED), model=model, physical_batch=3)
        assert torch.equal(torch.get_rng_state(), before) and len(model.draws) == len(views) > len(steps)
        secrets += itertools.chain(*model.draws)
        secrets += [args[0] for args, _ in samples + starts] + [args[-1] for args, _ in steps]
    assert len(set(secrets)) == len(secrets)


@pytest.mark.parametrize("changes", [{"strategy": "dp-adv"}, {"strategy": "dp", **AUGMENTED}])
def test_attack_starts_and_augmentations_are_secret_unless_seeded(changes):
    def first_views(seed):
        torch.manual_seed(0)
        with noise_multiplier(1.0), spy(algorithm, "make_views") as calls:
            fit(tiny_recipe(batch_size=24, epochs=1, **changes), model=steady_model(), seed=seed)
        return calls[0][1]

    assert not torch.equal(first_views(None), first_views(None))
    assert torch.equal(first_views(SEED), first_views(SEED))


def test_seeded_runs_that_differ_share_no_noise():
    other_data, other_start = tiny_data(), wide_model()
    other_data.train.store[0, 0, 0, 0] ^= 1
    other_start[1].bias.data[0] += 1e-3
    other_layers = wide_model()
    other_layers[0] = nn.Sequential(nn.Tanh(), nn.Flatten())
    usual = noise_of(seed=SEED)
    assert torch.equal(usual, noise_of(seed=SEED))
    for change in (
        {"seed": SEED + 1},
        {"data": other_data},
        {"model": other_start},
        {"model": other_layers},
        {"attack": {"steps": 2}},
        {"physical_batch": 4},
        {"precision": "bf16"},
        {"cuda_graphs": False},
    ):
        assert abs(F.cosine_similarity(usual, noise_of(**{"seed": SEED, **change}), 0)) < 0.05, change


def test_a_private_runs_first_weights_tell_nothing_of_its_data_or_seed():
    def start(data_seed, seed):
        return flat(Trainer(tiny_recipe(), tiny_data(seed=data_seed), seed=seed).model)

    assert torch.equal(start(0, SEED), start(1, SEED + 1))
    assert not torch.equal(start(0, None), start(0, None))


def test_no_file_holds_the_seed_or_a_key(tmp_path):
    data = tiny_data()
    with spy(Secrets, "key") as keys:
        fit(tiny_recipe(label_epsilon=1.0, **AUGMENTED), data, seed=SEED, out=tmp_path, checkpoint_seconds=0)
    forbidden = [str(SEED).encode(), SEED.to_bytes(8, "little"), SEED.to_bytes(8, "big")]
    forbidden += [form for _, key in keys for form in (key[:8], key[:8].hex().encode())]
    for path, content in contents(tmp_path).items():
        assert not any(secret in content for secret in forbidden), path
        assert "confidential" in path.parts or data.digest()[:12].encode() not in content


def test_released_files_hold_nothing_else_of_the_training_records(tmp_path):
    """Two training sets give the same files, but for the weights and what follows from them."""
    data, runs = tiny_data(), []
    for name, train in (("a", data.train), ("b", replace(tiny_data(seed=1).train, labels=data.train.labels * 0))):
        fit(data=replace(data, train=train), out=tmp_path / name, seed=SEED)
        figures = json.loads((tmp_path / name / "run.json").read_text())
        del figures["test_accuracy"], figures["robust_accuracy"], figures["weights_sha256"]
        with safe_open(tmp_path / name / "model.safetensors", "pt") as file:
            runs.append((figures, file.metadata(), sorted(file.keys())))
        assert {path.name for path in (tmp_path / name).iterdir()} == {"confidential", "model.safetensors", "run.json"}
    assert runs[0] == runs[1] and runs[0][2] == sorted(steady_model().state_dict())


@pytest.mark.parametrize("training", [True, False])
def test_a_model_that_stores_its_inputs_is_refused(tmp_path, training):
    class Storing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            if self.training == training:
                self.seen = x.detach().mean()
            return x

    with pytest.raises(PrivacyError), noise_multiplier(1.0):
        fit(tiny_recipe(strategy="dp"), model=nn.Sequential(Storing(), steady_model()), out=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_progress_counts_expected_batch_sizes(capsys, monkeypatch):
    seconds = itertools.count()
    monkeypatch.setattr(progress, "monotonic", lambda: next(seconds))  # one second an epoch
    figures = fit(tiny_recipe(epochs=4), progress=True).figures
    shown = capsys.readouterr().err
    assert re.findall(r"(\d+) examples/s", shown) == ["24"] * 4
    assert re.findall(r"0:00:0(\d) left", shown) == ["3", "2", "1", "0"]
    assert figures["epsilon"] <= float(re.findall(r"ε spent ≤ ([\d.]+)", shown)[-1]) <= 2
