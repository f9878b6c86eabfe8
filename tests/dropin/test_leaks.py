"""Ways in which an Opacus-style loop can leak in silence. Each is made right, or refused with the remedy."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

import dpadv
from dpadv import BatchMemoryManager, PrivacyEngine, PrivacyError
from dpadv.privacy.accounting import compute_epsilon
from tests import oracle, zoo
from tests.dropin.setting import classify, clipped_sum, influence, mlp, private, records, train

BOUND = 1 + 1e-4
WEIGHTS = torch.tensor([1e3, 1e-3, 1e-3])
pytestmark = pytest.mark.filterwarnings("ignore:With a generator")


def penalised(model, x, y):
    return classify(model, x, y) + sum(param.square().sum() for param in model.parameters())


def with_gradient_penalty(model, x, y):
    return torch.autograd.grad(classify(model, x.requires_grad_(), y), x, create_graph=True)[0].square().mean()


def mixing_between_parts(model, x, y):
    hidden = model._module[0](x)
    return F.cross_entropy(model._module[2](hidden - hidden.mean(0)), y)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda m, x, y: classify(m, torch.cat([x, x + 0.1]), y.repeat(2)), "own forward pass"),
        (lambda m, x, y: classify(m, x[1:], y[1:]), "keep every row"),
        (lambda m, x, y: classify(m, x, y) + classify(m, x[1:], y[1:]), "whole batch"),
        (lambda m, x, y: F.cross_entropy(m(x), y, weight=WEIGHTS), "class weights.*criterion"),
        (lambda m, x, y: 2 * nn.NLLLoss(WEIGHTS)(m(x).log_softmax(1), y) + 1, "class weights"),
        (lambda m, x, y: F.cross_entropy(m(x)[y > 0], y[y > 0]), "several records"),
        (lambda m, x, y: F.cross_entropy(m(x), y, reduction="sum"), "loss_reduction='sum'"),
        (penalised, "weight_decay"),
        (with_gradient_penalty, "create_graph"),
        (mixing_between_parts, "hidden.mean"),
    ],
)
def test_refused_before_the_weights_change(loss, message):
    model, optimizer, loader = private(batch_size=48)
    before = oracle.flat(model.parameters())
    with pytest.raises(PrivacyError, match=message):
        train(model, optimizer, loader, loss=loss)
    assert torch.equal(oracle.flat(model.parameters()), before)
    train(model, optimizer, loader)
    assert not torch.equal(oracle.flat(model.parameters()), before)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(16, affine=False), nn.BatchNorm1d(16).requires_grad_(False)])
def test_batch_norm_is_refused_at_the_start_and_when_it_is_switched_on(norm):
    model = nn.Sequential(nn.Linear(6, 16), norm, nn.Linear(16, 3))
    with pytest.raises(PrivacyError, match="GroupNorm"):
        private(model)
    model, optimizer, loader = private(model.eval())
    train(model, optimizer, loader)
    with pytest.raises(PrivacyError, match="GroupNorm"):
        train(model.train(), optimizer, loader)
    assert norm.running_mean.eq(0).all()


@pytest.mark.parametrize("name", ["batch mean", "tokens as rows"])
def test_models_that_mix_or_reshape_rows_are_bounded(name):
    model, (x,), y = zoo.build(name)
    x[0] *= 100
    assert 0.99 < influence(model, lambda m, x, y: zoo.loss(m(x), y), x, y) <= BOUND


def test_a_weighted_criterion_keeps_its_weights_and_couples_nothing():
    model, criterion, (x, y) = mlp(), nn.CrossEntropyLoss(WEIGHTS), records(12).tensors
    y[1:] = 1
    assert influence(model, lambda m, x, y: criterion(m(x), y), x, y, criterion=criterion) <= BOUND
    grads = oracle.example_grads(model, lambda m, x, y: WEIGHTS[y] * classify(m, x, y), x, y)
    bound, expected = oracle.clip_half(grads)
    actual = clipped_sum(model, lambda m, x, y: criterion(m(x), y), x, y, criterion=criterion, max_grad_norm=bound)
    oracle.assert_same(actual, expected, 1e-4)
    assert criterion(model(x), y) == F.cross_entropy(model(x), y, WEIGHTS)  # elsewhere it is unchanged


class MaskedMean(nn.Module):
    def forward(self, logits, labels):
        return F.cross_entropy(logits, labels, reduction="sum") / (labels >= 0).sum()


@pytest.mark.parametrize("kind", [nn.CrossEntropyLoss, MaskedMean])
def test_a_mean_over_tokens_is_taken_for_each_example(kind):
    model, (ids, _, labels) = nn.Embedding(50, 50), zoo.text_batch()
    criterion = kind()

    def loss(criterion, m, ids, labels):
        return criterion(m(ids).flatten(0, 1), labels.flatten())

    bound, expected = oracle.clip_half(oracle.example_grads(model, functools.partial(loss, kind()), ids, labels))
    actual = clipped_sum(
        model, functools.partial(loss, criterion), ids, labels, criterion=criterion, max_grad_norm=bound
    )
    oracle.assert_same(actual, expected, 1e-4)


def test_ghost_mode_clips_whatever_the_loss():
    moved = influence(mlp(), classify, *records(9).tensors, grad_sample_mode="ghost", max_grad_norm=0.01)
    assert 0.99 < moved <= BOUND


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_non_finite_example_counts_as_zero(poison):
    x, y = records(9).tensors
    x[0] = poison
    assert influence(mlp(), classify, x, y) < 1e-5


def test_noise_and_clipping_follow_the_same_scheduled_bound():
    plain = nn.Linear(6, 5000)
    model, optimizer, _, loader = private(plain, records(1), 1, grad_sample_mode="ghost", max_grad_norm=0.1)
    dpadv.ExponentialGradClip(optimizer, gamma=0.1).step()
    train(model, optimizer, loader)
    assert oracle.flat(p.grad for p in plain.parameters()).norm().item() == pytest.approx(0.01, rel=1e-3)
    optimizer.noise_multiplier = 2.0
    train(model, optimizer, loader)
    assert plain.weight.grad.std().item() == pytest.approx(0.02, rel=0.02)


class Jittered(data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index, torch.rand(())


def observed_randomness(workers=0, **options):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(1, 64), nn.Dropout())
    loader = data.DataLoader(Jittered(), 20, num_workers=workers, generator=torch.Generator().manual_seed(0))
    model, optimizer, loader = private(plain, loader=loader, noise_multiplier=1.0, **options)
    for indices, jitter in loader:
        seen, out = [indices, jitter[:3], torch.rand(3)], model(torch.ones(len(indices), 1))
        (0 * out.mean()).backward()
        optimizer.step()
    return [*seen, out[0] == 0, plain[0].weight.grad]


@pytest.mark.parametrize("workers", [0, 1])
def test_manual_seed_reveals_nothing_and_an_explicit_generator_repeats_everything(workers):
    assert not any(map(torch.equal, observed_randomness(workers), observed_randomness(workers)))
    seeded = [observed_randomness(n, noise_generator=torch.Generator().manual_seed(5)) for n in (0, workers)]
    assert all(map(torch.equal, *seeded))


def test_seeded_runs_that_differ_share_no_noise():
    first, second = (
        observed_randomness(noise_generator=torch.Generator().manual_seed(5), max_grad_norm=bound)[-1] / bound
        for bound in (1.0, 2.0)
    )
    assert not torch.allclose(first, second)
    with pytest.raises(ValueError, match="secure_mode"):
        private(engine=PrivacyEngine(secure_mode=True), noise_generator=torch.Generator())


def test_seeded_runs_whose_physical_batches_get_other_masks_share_no_noise():
    def noise(limit):
        torch.manual_seed(0)
        plain, generator = nn.Sequential(nn.Linear(6, 3), nn.Dropout()), torch.Generator().manual_seed(5)
        model, optimizer, loader = private(plain, batch_size=48, noise_multiplier=1.0, noise_generator=generator)
        with BatchMemoryManager(data_loader=loader, max_physical_batch_size=limit, optimizer=optimizer) as batches:
            train(model, optimizer, batches, loss=lambda m, x, y: 0 * classify(m, x, y))
        return plain[0].weight.grad

    assert torch.equal(noise(5), noise(5)) and not torch.allclose(noise(5), noise(9))


def test_a_checkpoint_in_the_first_format_loads(tmp_path):
    saved, engine = mlp(), PrivacyEngine()
    spent = {"history": [(2.0, 0.25, 4)], "mechanism": "pld", "run": "0" * 32}
    privacy = {"format_version": 1, "noise_multiplier": 2.0, "max_grad_norm": 0.5, "steps": 4, "origin": None}
    optimizer_state = torch.optim.SGD(saved.parameters(), lr=0.3).state_dict() | {
        "privacy": privacy | {"accountant": spent}
    }
    parts = {"module_state_dict": saved.state_dict(), "optimizer_state_dict": optimizer_state}
    torch.save(parts | {"format_version": 1, "privacy_accountant_state_dict": spent}, tmp_path / "run.pt")
    model, optimizer, loader = private(engine=engine)
    engine.load_checkpoint(path=tmp_path / "run.pt", module=model, optimizer=optimizer)
    assert torch.equal(oracle.flat(model.parameters()), oracle.flat(saved.parameters()))
    train(model, optimizer, loader)
    assert engine.accountant.history == [(2.0, 0.25, 8)] and optimizer.max_grad_norm == 0.5


def test_a_seeded_resume_goes_on_with_new_noise_and_the_scheduled_values(tmp_path):
    def start():
        torch.manual_seed(0)
        engine, generator = PrivacyEngine(), torch.Generator().manual_seed(7)
        model, optimizer, loader = private(engine=engine, noise_multiplier=2.0, noise_generator=generator)
        noise = dpadv.LambdaNoise(optimizer, noise_lambda=lambda epoch: 0.9**epoch)
        clip = dpadv.StepGradClip(optimizer, step_size=1, gamma=0.5)
        parts = {"module": model, "optimizer": optimizer, "noise_scheduler": noise, "grad_clip_scheduler": clip}

        def epoch():
            train(model, optimizer, loader)
            noise.step(), clip.step()
            return oracle.flat(model.parameters())

        return engine, parts | {"path": tmp_path / "run.pt"}, epoch

    engine, parts, epoch = start()
    epoch()
    engine.save_checkpoint(**parts, checkpoint_dict={"epoch": 1})
    unbroken = epoch()
    resumed, resumed_parts, resumed_epoch = start()
    assert resumed.load_checkpoint(**resumed_parts)["epoch"] == 1
    assert (resumed_parts["optimizer"].noise_multiplier, resumed_parts["optimizer"].max_grad_norm) == (1.8, 0.5)
    assert torch.equal(resumed_epoch(), unbroken)
    assert resumed.accountant.history == engine.accountant.history == [(2.0, 0.25, 4), (1.8, 0.25, 4)]

    engine.load_checkpoint(**parts)  # going back forgives nothing and repeats nothing
    assert not torch.equal(epoch(), unbroken)
    assert len(engine.accountant) == 12


def test_the_optimizers_state_alone_carries_the_privacy_spent():
    model, optimizer, loader = private(noise_multiplier=1.0)
    train(model, optimizer, loader)
    engine = PrivacyEngine()
    private(engine=engine)[1].load_state_dict(optimizer.state_dict())
    assert engine.accountant.history == [(1.0, 0.25, 4)]
    with pytest.raises(PrivacyError, match="state_dict"):
        copy.deepcopy(optimizer)


@pytest.mark.parametrize("sampler", [data.SubsetRandomSampler(range(5, 15)), list(range(5, 15))])
def test_rows_that_the_sampler_leaves_out_stay_out(sampler):
    _, optimizer, loader = private(loader=data.DataLoader(Jittered(), 5, sampler=sampler))
    assert {index for _ in range(20) for indices, _ in loader for index in indices.tolist()} == set(range(5, 15))
    assert (loader.sample_rate, optimizer.expected_batch_size) == (0.5, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": data.WeightedRandomSampler(torch.ones(40), 40)}, "WeightedRandomSampler"),
        ({"sampler": data.RandomSampler(range(40), replacement=True)}, "same chance"),
        ({"batch_sampler": [[0, 1], [2]]}, "same chance"),
        ({"sampler": [0, 1, 1]}, "more than once"),
    ],
)
def test_samplers_that_cannot_be_followed_are_refused(options, message):
    with pytest.raises(PrivacyError, match=message):
        private(loader=data.DataLoader(Jittered(), **options))


@pytest.mark.parametrize(("poisson", "shuffle"), [(True, False), (False, True), (False, False)])
def test_the_budget_is_spent_and_cannot_be_passed(poisson, shuffle):
    engine, loader = PrivacyEngine(), data.DataLoader(records(), 12, shuffle=shuffle)
    made = private(
        engine=engine, loader=loader, target_epsilon=2, target_delta=1e-5, epochs=3, poisson_sampling=poisson
    )
    train(*made, epochs=3)
    before = oracle.flat(made[0].parameters())
    with pytest.raises(PrivacyError, match="past the 2"):
        train(*made)
    assert 1.99 < engine.get_epsilon(1e-5) <= 2
    assert torch.equal(oracle.flat(made[0].parameters()), before)


def test_a_noise_schedule_cannot_overspend():
    engine = PrivacyEngine()
    made = private(engine=engine, target_epsilon=2, target_delta=1e-5, epochs=3)
    dpadv.ExponentialNoise(made[1], gamma=0.7).step()
    with pytest.raises(PrivacyError, match="past the 2"):
        train(*made, epochs=3)
    assert 1.5 < engine.get_epsilon(1e-5) <= 2


@pytest.mark.parametrize(("shuffle", "sensitivity", "mechanisms"), [(True, 5**0.5, 2), (False, 2, 8)])
def test_fixed_batches_are_accounted_without_amplification(shuffle, sensitivity, mechanisms):
    engine, loader = PrivacyEngine(), data.DataLoader(records(), 12, shuffle=shuffle)
    train(*private(engine=engine, loader=loader, noise_multiplier=6.0, poisson_sampling=False), epochs=2)
    expected = compute_epsilon(noise_multiplier=6 / sensitivity, sample_rate=1, steps=mechanisms, delta=1e-5)
    assert engine.get_epsilon(1e-5) == pytest.approx(expected)


@pytest.mark.parametrize("poisson", [True, False])
def test_batches_from_the_original_loader_are_refused(poisson):
    original = data.DataLoader(records(), 12)
    model, optimizer, _ = private(loader=original, poisson_sampling=poisson)
    with pytest.raises(PrivacyError, match="did not hand out"):
        train(model, optimizer, original)


def test_a_batch_cannot_be_stepped_on_twice_skipped_or_accumulated():
    model, optimizer, loader = private(dataset=records(400), batch_size=100, poisson_sampling=True)
    with pytest.raises(PrivacyError, match="already stepped on"):
        train(model, optimizer, [next(iter(loader))] * 2)
    with pytest.raises(PrivacyError, match="skipped"):
        train(model, optimizer, (batch for i, batch in enumerate(loader) if i), epochs=1)
    with pytest.raises(PrivacyError, match="BatchMemoryManager"):
        for batch in loader:
            classify(model, *batch).backward()
        optimizer.step()


def test_a_half_done_batch_is_dropped():
    plain, dataset = mlp(), records(12)
    expected = clipped_sum(plain, classify, *dataset.tensors)
    model, optimizer, loader = private(plain, dataset, 12)
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=5, optimizer=optimizer) as pieces:
        train(model, optimizer, [next(iter(pieces))])
        train(model, optimizer, pieces)
    oracle.assert_same({name: 12 * param.grad for name, param in plain.named_parameters()}, expected, 1e-5)


def test_the_rest_of_a_batch_is_refused_after_a_part_has_failed():
    engine = PrivacyEngine()
    model, optimizer, loader = private(batch_size=48, engine=engine)
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=16, optimizer=optimizer) as parts:
        first, second, third = parts
        train(model, optimizer, [first])
        with pytest.raises(PrivacyError, match="several records"):
            train(model, optimizer, [second], loss=lambda m, x, y: classify(m, x / x.max(), y))
        with pytest.raises(PrivacyError, match="earlier part"):
            train(model, optimizer, [third])
        train(model, optimizer, parts)
    assert len(engine.accountant) == 1


def test_two_batches_that_were_read_ahead_cannot_share_a_step():
    model, optimizer, loader = private(poisson_sampling=False)
    for batch in list(loader)[:2]:
        classify(model, *batch).backward()
    with pytest.raises(PrivacyError, match="count twice"):
        optimizer.step()


def test_grad_scaler_is_refused():
    model, optimizer, loader = private()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(classify(model, *next(iter(loader)))).backward()
    with pytest.raises(PrivacyError, match="bfloat16"):
        scaler.step(optimizer)


def test_an_input_overwritten_before_the_step_is_refused():
    model, optimizer, loader = private(batch_size=48)
    x, y = next(iter(loader))
    classify(model, x, y).backward()
    x.zero_()
    with pytest.raises(PrivacyError, match="in place"):
        optimizer.step()


def test_several_processes_need_a_distributed_model(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(PrivacyError, match="DPDDP"):
        private()
