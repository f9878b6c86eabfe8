"""What the check does from step to step, and outside the loop."""

import doctest
import importlib
import io
import itertools
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import dpadv
from dpadv import PrivacyEngine, PrivacyError, per_example
from dpadv.internals import function_modes
from dpadv.loop_check import check
from tests import oracle
from tests.dropin.setting import classify, clipped_sum, influence, mlp, private, records, train
from tests.loop_check.loops import COUPLED, SOUND, dice, hot

ce = F.cross_entropy


def weighted_by_a_number(m, x, y, late):
    return classify(m, x, y) + (0.3 if late else 0.0) * m(x).mean(0).square().sum()


def weighted_by_a_tensor(m, x, y, late):
    return classify(m, x, y) + torch.tensor(0.3 * late) * m(x).mean(0).square().sum()


def mixing_from_one_to_less(m, x, y, late):
    share = 0.9 if late else 1.0
    return classify(m, share * x + (1 - share) * x.flip(0), y)


def class_weights_that_were_equal(m, x, y, late):
    return ce(m(x), y, torch.tensor([5.0 if late else 1.0, 1.0, 1.0]))


def another_branch(m, x, y, late):
    return classify(m, x / x.max() if late else x, y)


@pytest.mark.parametrize(
    ("loop", "turn"),
    [
        (weighted_by_a_number, 500),
        (weighted_by_a_tensor, 9),
        (mixing_from_one_to_less, 9),
        (class_weights_that_were_equal, 9),
        (another_branch, 9),
    ],
)
def test_a_loop_that_turns_coupled_is_caught_at_that_step(loop, turn):
    engine, steps = PrivacyEngine(), itertools.count()
    made = private(dataset=records(1200), batch_size=40, engine=engine)
    with pytest.raises(PrivacyError, match="several records"):
        train(*made, epochs=20, loss=lambda *args: loop(*args, late=next(steps) >= turn))
    assert len(engine.accountant) == turn


@pytest.mark.parametrize("name", ["focal", "sum_over_every_kind_of_size", "pgd_on_a_delta", "logging_everywhere"])
@pytest.mark.filterwarnings("ignore:With a generator")
def test_a_program_is_recognised_whatever_the_batchs_size(name):
    with mock.patch.object(check, "probe", wraps=check.probe) as probe:
        made = private(dataset=records(2000), batch_size=100, noise_generator=torch.Generator().manual_seed(0))
        train(*made, loss=SOUND[name])
    assert probe.call_count <= 2  # of 20 steps; the second is for a size that happens to be a multiple of another


def test_a_schedule_after_logging_is_neither_refused_nor_probed_at_every_step():
    steps, log = itertools.count(1), []

    def annealed(m, x, y):
        log.append((loss := classify(m, x, y)).item())
        weight = next(steps) / 77
        return loss + weight * m(x).square().mean()

    with mock.patch.object(check, "probe", wraps=check.probe) as probe:
        train(*private(dataset=records(3000), batch_size=50), loss=annealed)
    assert len(log) == 60 and probe.call_count <= 5


@pytest.mark.parametrize("bound", [1e-3, 10.0])
@pytest.mark.parametrize("ignored", [-100, 0])
def test_an_ignored_label_changes_no_other_gradient(ignored, bound):
    def loss(m, x, y):
        return ce(m(x), y, ignore_index=ignored)

    model, (x, y) = mlp(), records(12).tensors
    y[0] = ignored
    assert influence(model, loss, x, y, max_grad_norm=bound) < 1e-5
    kept = y != ignored
    expected = clipped_sum(model, classify, x[kept], y[kept], max_grad_norm=bound)
    oracle.assert_same(clipped_sum(model, loss, x, y, max_grad_norm=bound), expected, 1e-4)


def running_mean():
    mean = torch.zeros(6)

    def loop(m, x, y):
        loss = classify(m, x - mean, y)
        mean.data.mul_(0.9).add_(0.1 * x.mean(0))
        return loss

    return loop


def the_batch_before():
    before = []

    def loop(m, x, y):
        before.append(x)
        return classify(m, x + before[0][:1] if len(before) > 1 else x, y)

    return loop


def head_with_its_own_optimizer():
    head = nn.Linear(3, 3)
    plain = torch.optim.SGD(head.parameters(), lr=0.1)

    def loop(m, x, y):
        plain.step()
        plain.zero_grad()
        return ce(head(m(x)), y)

    return loop


@pytest.mark.parametrize("make", [running_mean, the_batch_before, head_with_its_own_optimizer])
def test_what_an_earlier_batch_went_into_is_refused(make):
    engine = PrivacyEngine()
    with pytest.raises(PrivacyError, match="another private batch"):
        train(*private(dataset=records(200), batch_size=50, engine=engine), loss=make())
    assert len(engine.accountant) == 1


def test_a_statistic_from_a_pass_over_the_private_loader_is_refused():
    model, optimizer, loader = private(dataset=records(200), batch_size=50)
    mean = torch.cat([x for x, _ in loader]).mean(0)
    with pytest.raises(PrivacyError, match="another private batch"):
        train(model, optimizer, loader, loss=lambda m, x, y: classify(m, x - mean, y))


@pytest.mark.parametrize("after_the_step", [False, True])
def test_a_running_mean_of_values_that_were_read_is_refused(after_the_step):
    model, optimizer, loader = private(dataset=records(200), batch_size=50)
    state = [torch.zeros(())]
    with pytest.raises(PrivacyError, match="left the batch"):
        for x, y in loader:
            classify(model, x - state[0], y).backward()
            if after_the_step:
                optimizer.step()
            mean = state[0]
            mean.mul_(0.5).add_(0.5 * x.mean().item())
            if not after_the_step:
                optimizer.step()


def test_a_slice_is_checked_again_once_a_batch_is_longer_than_it():
    model, optimizer, loader = private(batch_size=48)

    def first_thirty(m, x, y):
        return ce(m(x), y, reduction="none")[:30].sum() / len(x)

    with dpadv.BatchMemoryManager(data_loader=loader, max_physical_batch_size=24, optimizer=optimizer) as halves:
        train(model, optimizer, halves, loss=first_thirty)
    with pytest.raises(PrivacyError, match="position"):
        train(model, optimizer, loader, loss=first_thirty)


class Scaled(nn.Linear):
    scale = 1.0

    def forward(self, x):
        return super().forward(x / self.scale)


def sets_a_number(model, x):
    model.scale = x.std().item()


def sets_a_tensor(model, x):
    model.scale = x.std()


def sets_the_bias(model, x):
    model.bias.data.copy_(x.mean(0)[:3])


@pytest.mark.parametrize("store", [sets_a_number, sets_a_tensor, sets_the_bias])
def test_a_statistic_stored_in_the_model_is_refused(store):
    plain = Scaled(6, 3)
    with pytest.raises(PrivacyError, match=r"from (a private|the) batch"):
        train(*private(plain, batch_size=48), loss=lambda m, x, y: store(plain, x) or classify(m, x, y))


@pytest.mark.parametrize("name", ["batch_dice", "standardised", "through_item", "sum_where_a_mean_is_due"])
@pytest.mark.parametrize("read", [lambda loader: [next(iter(loader))], list])
def test_batches_that_have_left_the_iterator_are_checked_too(read, name):
    model, optimizer, loader = private(dataset=records(200), batch_size=50)
    train(model, optimizer, read(loader), loss=SOUND["sum_over_every_kind_of_size"])
    train(model, optimizer, read(loader), loss=SOUND["picked_by_arange"])
    with pytest.raises(PrivacyError, match="This line"):
        train(model, optimizer, read(loader), loss=COUPLED[name][0])


@pytest.mark.parametrize("name", ["batch_dice", "root_mean_square", "sum_where_a_mean_is_due"])
def test_the_loss_is_checked_without_a_private_loader(name):
    plain = mlp()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    optimizer = dpadv.DPOptimizer(optimizer, noise_multiplier=0, max_grad_norm=1, expected_batch_size=12)
    made = dpadv.GradSampleModule(plain), optimizer, DataLoader(records(), 12)
    for sound in ("focal", "fgsm_by_backward", "dice_for_each_example", "picked_by_arange"):
        train(*made, loss=SOUND[sound])
    with pytest.raises(PrivacyError, match="This line"):
        train(*made, loss=COUPLED[name][0])


def test_a_batch_that_is_cut_by_hand_is_checked_before_the_cut_too():
    model, optimizer, loader = private(batch_size=48)

    def in_halves(prepare):
        for x, y in loader:
            optimizer.signal_skip_step()
            train(model, optimizer, zip(prepare(x).split(24), y.split(24), strict=True))

    in_halves(lambda x: x / 2)
    with pytest.raises(PrivacyError, match="several records"):
        in_halves(lambda x: x / x.max())


@pytest.mark.parametrize(
    "part", [lambda x, y, row: (x[row : row + 1] / x.max(), y[row : row + 1]), lambda x, y, row: (x[:1], y[:1])]
)
def test_a_part_that_is_cut_by_hand_uses_its_own_rows_once(part):
    model, optimizer, loader = private(batch_size=48)
    with pytest.raises(PrivacyError, match="part of the batch"):
        for x, y in loader:
            for row in range(2):
                optimizer.signal_skip_step()
                train(model, optimizer, [part(x, y, row)])


def test_a_function_as_criterion_is_checked_or_in_a_ghost_mode_runs_alone():
    def criterion(logits, y):
        return dice(logits.softmax(1), hot(y, logits))

    model, batch = mlp(), records(12)
    with pytest.raises(PrivacyError, match="per_example"):
        clipped_sum(model, COUPLED["batch_dice"][0], *batch.tensors, criterion=criterion)
    bound, expected = oracle.clip_half(oracle.example_grads(model, COUPLED["batch_dice"][0], *batch.tensors))
    *made, alone, loader = private(model, batch, 12, criterion=criterion, grad_sample_mode="ghost", max_grad_norm=bound)
    train(*made, loader, loss=lambda m, x, y: alone(m(x), y))
    oracle.assert_same({name: 12 * param.grad for name, param in model.named_parameters()}, expected, 1e-4)


@pytest.mark.parametrize("size", [0, 1, 3])
def test_per_example_keeps_structure_shapes_and_gradients(size):
    x = torch.rand(size, 4, requires_grad=True)
    rows, named = per_example(lambda row, power: (row / row.sum(), {"total": row.sum() ** power}))(x, power=2)
    torch.testing.assert_close((rows, named["total"]), (x / x.sum(1, keepdim=True), x.sum(1) ** 2))
    torch.testing.assert_close(
        torch.autograd.grad(named["total"].sum(), x)[0], 2 * x.sum(1, keepdim=True).expand(-1, 4)
    )


def test_per_examples_own_example_runs():
    assert doctest.testmod(importlib.import_module("dpadv.dropin.per_example")) == (0, 3)


def test_a_gan_trains_its_generator_through_the_private_discriminator():
    generator, engine = nn.Linear(4, 6), PrivacyEngine()
    plain, start = torch.optim.Adam(generator.parameters()), generator.weight.clone()
    discriminator, optimizer, loader = private(nn.Linear(6, 1), records(200), 40, engine)
    for x, _ in loader:
        optimizer.zero_grad()
        label, fake = torch.ones(x.size(0), 1), generator(torch.randn(x.size(0), 4))
        F.binary_cross_entropy_with_logits(discriminator(fake.detach()), 0 * label).backward()
        F.binary_cross_entropy_with_logits(real := discriminator(x), label).backward()
        assert real.mean().item()
        optimizer.step()
        plain.zero_grad()
        F.binary_cross_entropy_with_logits(discriminator(fake), torch.ones_like(real)).backward()
        plain.step()
    assert len(engine.accountant) == 5 and not torch.equal(generator.weight, start)


def test_two_runs_in_one_process_share_nothing():
    def make(seed):
        torch.manual_seed(seed)
        with pytest.warns(UserWarning, match="generator"):
            return private(
                dataset=records(120),
                batch_size=30,
                noise_multiplier=1.0,
                noise_generator=torch.Generator().manual_seed(seed),
            )

    together, apart = [make(1), make(2)], [make(1), make(2)]
    for batches in zip(*(loader for *_, loader in together), strict=True):
        for (model, optimizer, _), batch in zip(together, batches, strict=True):
            optimizer.zero_grad()
            SOUND["sum_over_len"](model, *batch).backward()
        for _, optimizer, _ in together[::-1]:
            optimizer.step()
    for made, (model, *_) in zip(apart, together, strict=True):
        train(*made, loss=SOUND["sum_over_len"])
        assert torch.equal(oracle.flat(made[0].parameters()), oracle.flat(model.parameters()))
    with pytest.raises(PrivacyError, match="make_private returned"):
        train(*together[0][:2], itertools.chain([next(iter(together[0][2])) and next(iter(together[1][2]))]))


def test_nothing_is_left_behind_when_the_loop_is_left():
    *_, loader = private(dataset=records(40), batch_size=40)
    for x, _ in loader:
        seen = x.size(0), x.shape
        assert len(function_modes()) == 1
        break
    torch.save({"seen": seen}, file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, weights_only=True) == {"seen": (40, (40, 6))}
    assert not function_modes() and type(torch.ones(len(x))) is torch.Tensor
    restored = pickle.loads(pickle.dumps((seen, x)))
    assert restored[0] == (40, (40, 6)) and type(restored[0][0]) is int and type(restored[1]) is torch.Tensor
    with pytest.raises(KeyError), torch.device("cpu"):
        for _ in loader:
            raise KeyError
    assert not function_modes()
