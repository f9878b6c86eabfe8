import copy
import json
import os
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from dpadv import load_model, robust_accuracy
from dpadv.data import load_data
from dpadv.models import BUILT_IN
from dpadv.privacy.mechanism import Mechanism
from dpadv.training import STRATEGIES, Recipe, Trainer, algorithm, evaluation, open_run, trainer
from dpadv.training.feed import Feed
from tests.training.helpers import (
    SEED,
    before_each_batch,
    fit,
    flat,
    noise_multiplier,
    spy,
    steady_model,
    tiny_arrays,
    tiny_data,
    tiny_recipe,
)


@pytest.fixture(autouse=True)
def _no_accountant():
    with noise_multiplier(2.6):  # about what the digits recipe calibrates to
        yield


def test_each_strategy_learns_the_digits_and_attacks_help():
    data, figures = load_data("digits"), {}
    for strategy in STRATEGIES:
        model, figures[strategy] = fit(Recipe.load("fast", data, strategy=strategy), data, seed=SEED)
        accuracy = robust_accuracy(model, data.test.images(slice(None)), data.test.labels, None)
        assert figures[strategy]["test_accuracy"] == accuracy > (0.8 if "dp" in strategy else 0.95)
    assert figures["adv"]["robust_accuracy"] > figures["none"]["robust_accuracy"] + 0.15
    assert figures["none"]["epsilon"] is figures["adv"]["noise_multiplier"] is None


@pytest.mark.parametrize("strategy", ["none", "dp"])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("sgd", lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, weight_decay=0.1)),
        ("adam", lambda params: torch.optim.Adam(params, 0.1, weight_decay=0.1)),
        ("adamw", lambda params: torch.optim.AdamW(params, 0.1, weight_decay=0.1)),
    ],
)
def test_without_noise_or_clipping_it_is_plain_pytorch(strategy, name, make):
    data, plain = tiny_data(), steady_model()
    optimizer, average = make(plain.parameters()), flat(plain)
    for step, rate in enumerate([0.1, 0.1, 0.1, 0.05]):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        F.cross_entropy(plain(data.train.images(slice(None))), data.train.labels).backward()
        optimizer.step()
        average.lerp_(flat(plain), 1 - min(0.2, (1 + step) / (10 + step)))

    recipe = tiny_recipe(strategy=strategy, optimizer=name, weight_decay=0.1, batch_size=24, epochs=4, decay_share=0.5)
    recipe = recipe.replace(max_grad_norm=1e4) if recipe.private else recipe
    for decay, expected in ((0.0, flat(plain)), (0.2, average)):
        with noise_multiplier(0.0):
            result = fit(recipe.replace(ema_decay=decay), model=steady_model(), physical_batch=7)
        torch.testing.assert_close(flat(result.model), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.filterwarnings("error")  # the engine warns of its slow path
def test_built_in_models_train_and_load(tmp_path, name):
    recipe = tiny_recipe(model=name, epochs=1, batch_size=3, multiplicity=2, flip=True)
    model, _ = fit(recipe, tiny_data(3), out=tmp_path)
    x, loaded = torch.rand(2, 3, 6, 6), load_model(tmp_path)
    assert not loaded.training and torch.equal(loaded(x), model(x))


class Jittered(Dataset):
    """Draws from the global generator, as torchvision's transforms do, and notes who read it."""

    def __init__(self, readers):
        self.images, self.labels, *_ = tiny_arrays()
        self.readers = readers

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        (self.readers / str(os.getpid())).touch()
        return self.images[index] * torch.rand(()), self.labels[index]


def test_a_dataset_trains_as_its_tensors_do():
    x_train, y_train, x_test, y_test = tiny_arrays()
    from_tensors = fit(data=((x_train, y_train), (x_test, y_test)), seed=SEED, physical_batch=3)
    datasets = TensorDataset(x_train, y_train), TensorDataset(x_test, y_test)
    assert torch.equal(flat(fit(data=datasets, seed=SEED, physical_batch=3).model), flat(from_tensors.model))


def test_a_dataset_is_read_by_other_processes_under_secret_keys(tmp_path):
    def inputs(seed):
        torch.manual_seed(0)
        with spy(algorithm, "make_views") as calls:
            fit(tiny_recipe(batch_size=24), (Jittered(tmp_path), Jittered(tmp_path)), seed=seed)
        return torch.stack([args[1] for args, _ in calls])

    unseeded = inputs(None)
    assert not torch.equal(*unseeded) and not torch.equal(unseeded, inputs(None))
    assert torch.equal(inputs(SEED), inputs(SEED))
    assert {file.name for file in tmp_path.iterdir()} > {str(os.getpid())}


def test_reading_runs_ahead_into_the_next_step():
    x_train, y_train, x_test, y_test = tiny_arrays()
    with spy(Feed, "_divide") as planned, pytest.MonkeyPatch.context() as patch:
        ahead = []
        patch.setattr(algorithm, "make_views", lambda _, x, *rest: ahead.append(len(planned)) or x[:, None])
        fit(tiny_recipe(batch_size=24, epochs=3), (TensorDataset(x_train, y_train), TensorDataset(x_test, y_test)))
    assert ahead[0] > 1


def out_of_memory_above(limit, error):
    """Fail in the middle of the second step, once part of its gradient has been summed."""

    def fail(batch):
        step, _, position, size = batch.place
        if step == 1 and position > 0 and size > limit:
            raise error

    return before_each_batch(fail)


OUT_OF_MEMORY = [
    torch.OutOfMemoryError(),
    MemoryError(),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    RuntimeError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("GET was unable to find an engine to execute this computation"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
]


@pytest.mark.parametrize("error", OUT_OF_MEMORY)
@pytest.mark.parametrize("strategy", ["dp", "none"])
def test_a_step_that_runs_out_of_memory_is_redone_on_the_same_sample(strategy, error):
    recipe = tiny_recipe(strategy=strategy, batch_size=20, epochs=3)
    with noise_multiplier(0.0):
        unbroken = fit(recipe, model=steady_model(), seed=SEED, physical_batch=8).model
        with out_of_memory_above(2, error), spy(trainer, "halved") as halvings:
            redone = fit(recipe, model=steady_model(), seed=SEED, physical_batch=8).model
    assert [size for _, size in halvings] == [4, 2]
    torch.testing.assert_close(flat(redone), flat(unbroken))


def test_an_unseeded_redo_keeps_its_sample_too():
    with out_of_memory_above(4, MemoryError()), spy(algorithm, "poisson_sample") as samples:
        fit(tiny_recipe(batch_size=80), tiny_data(100), physical_batch=8)
    assert len(samples) == 3 and torch.equal(samples[1][1], samples[2][1])


def test_seeded_runs_share_no_noise_once_one_has_halved_its_batches():
    def noise_keys(physical_batch):
        with spy(Mechanism, "step") as steps:
            fit(tiny_recipe(batch_size=20, epochs=3), seed=SEED, physical_batch=physical_batch)
        return [args[1] for args, _ in steps]

    whole, small = noise_keys(8), noise_keys(4)
    with out_of_memory_above(4, MemoryError()):
        halved = noise_keys(8)
    assert halved[0] == whole[0] and not set(halved[1:]) & {*whole, *small}


def test_torch_reports_a_failed_cpu_allocation_as_expected(monkeypatch):
    monkeypatch.setattr(algorithm, "make_views", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(MemoryError, match="one example at a time"):
        fit()


def test_evaluation_shrinks_its_batches_too(monkeypatch):
    expected, real = fit(seed=SEED).figures["test_accuracy"], evaluation.to_float

    def to_float(pixels, memory_format):
        if len(pixels) > 2:
            raise torch.OutOfMemoryError
        return real(pixels, memory_format)

    monkeypatch.setattr(evaluation, "to_float", to_float)
    assert fit(seed=SEED).figures["test_accuracy"] == expected


def normed_model():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 3))


@pytest.fixture
def fine_tuning(tmp_path):
    public = normed_model()
    public(torch.rand(5, 3, 6, 6))
    save_file(public.state_dict(), tmp_path / "public.safetensors")
    return public, tiny_recipe(model=f"{__name__}:normed_model", weights=str(tmp_path / "public.safetensors"))


def test_batch_norm_needs_a_choice_only_under_privacy(fine_tuning):
    public, recipe = fine_tuning
    with pytest.raises(ValueError, match=r'BatchNorm.*"frozen".*"group"'):
        fit(recipe)
    assert not torch.equal(fit(recipe.replace(strategy="none")).model[1].running_mean, public[1].running_mean)


def test_frozen_statistics_and_layers_stay_as_they_came(fine_tuning, tmp_path):
    public, recipe = fine_tuning
    fit(recipe.replace(batch_norm="frozen", train_only=["3", "1.bias"], weight_decay=0.1), out=tmp_path / "run")
    tuned = load_model(tmp_path / "run", trust_code=True).state_dict()
    changed = {name for name, value in public.state_dict().items() if not torch.equal(value, tuned[name])}
    assert changed == {"3.weight", "3.bias", "1.bias"}


def test_a_torchvision_model_trains_with_group_norm_and_loads(tmp_path):
    model, _ = fit(
        tiny_recipe(model="shufflenet_v2_x0_5", batch_norm="group", epochs=1, batch_size=3), tiny_data(3), out=tmp_path
    )
    loaded, x = load_model(tmp_path), torch.rand(2, 3, 6, 6)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in loaded.modules())
    assert torch.equal(flat(loaded), flat(model)) and loaded(x).shape == (2, 3)


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(3, 4, 3), nn.Linear(64, 3)

    def forward(self, x):
        return self.linear(self.conv(x).view(len(x), -1))


@pytest.mark.parametrize("strategy", ["adv", "dp-adv"])
def test_a_model_that_cannot_take_channels_last_still_trains(tmp_path, strategy):
    model = Viewing()
    start = copy.deepcopy(model)
    assert fit(tiny_recipe(strategy=strategy, crop_padding=1), model=model, out=tmp_path).model is model
    assert not torch.equal(flat(model), flat(start))
    with pytest.raises(ValueError, match="pass one like it"):
        load_model(tmp_path)
    assert torch.equal(flat(load_model(tmp_path, model=start)), flat(model))


def test_built_in_models_get_channels_last_weights_and_inputs():
    with spy(algorithm, "make_views") as calls:
        model, _ = fit(tiny_recipe(model="tanh-cnn", flip=True, multiplicity=2))
    tensors = [param for param in model.parameters() if param.dim() == 4] + [views.flatten(0, 1) for _, views in calls]
    assert all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in tensors)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"batch_size": 25}, {}, "batch_size is 25, but there are only 24"),
        ({"train_only": ["head"]}, {}, "train_only names 'head'"),
        ({"weights": "absent.safetensors"}, {}, "absent.safetensors: not a readable"),
        ({}, {"model": nn.Sequential(nn.Flatten(), nn.Linear(108, 5))}, "one logit for each of the 3 classes"),
        ({}, {"model": nn.Sequential(nn.Flatten(), nn.Linear(784, 3))}, r"fails on images of shape \(3, 6, 6\)"),
        ({}, {"model": nn.Flatten()}, "no trainable parameters"),
        ({}, {"device": "gpu"}, "unknown device"),
        ({}, {"device": "cuda:99"}, "cannot train on cuda:99"),
        ({}, {"data": TensorDataset(*tiny_arrays()[:2])}, "public test set"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, changes, options, cause):
    with pytest.raises(ValueError, match=cause):
        fit(tiny_recipe(**changes), out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_second_fit_is_refused():
    once = Trainer(tiny_recipe(), tiny_data())
    once.fit()
    with pytest.raises(RuntimeError, match="spend more privacy"):
        once.fit()


def test_divergence_is_an_error_and_releases_nothing(tmp_path):
    with pytest.raises(ValueError, match="diverged"):
        fit(tiny_recipe(strategy="none", learning_rate=1e30, weight_decay=1e30), out=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_the_run_folder_gives_the_auditor_what_it_needs(tmp_path):
    data = tiny_data()
    model, figures = fit(tiny_recipe(ema_decay=0.5, label_epsilon=0.1), data, out=tmp_path)
    run = open_run(tmp_path)
    assert run.figures == figures == json.loads((tmp_path / "run.json").read_text()) and run.recipe.delta == 1e-5
    assert run.folder.confidential.stat().st_mode & 0o077 == 0
    first, last = run.probes()
    assert (first.epoch, last.epoch) == (1, 2) and torch.equal(first.train_labels, last.train_labels)
    logits = model(data.train.images(slice(None)))
    rows = torch.cdist(last.train_logits, logits).argmin(1)
    torch.testing.assert_close(last.train_logits, logits[rows])
    assert torch.equal(last.train_labels, data.train.labels[rows])
    assert run.load_data(data) is data
    with pytest.raises(ValueError, match="not the data"):
        run.load_data(replace(data, train=data.train.subset(slice(1, None))))


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_on_a_gpu(tmp_path, strategy):
    recipe = tiny_recipe(strategy=strategy, model="tanh-cnn", epochs=30, flip=True, multiplicity=2, ema_decay=0.5)
    with noise_multiplier(0.01):
        model, figures = fit(recipe, out=tmp_path, device="cuda")
    assert figures["test_accuracy"] == 1 and torch.equal(flat(load_model(tmp_path)), flat(model).cpu())
