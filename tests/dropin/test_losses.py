"""What happens between a private model's outputs and the loss must not let one record change another's gradient."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from dpadv import BatchMemoryManager, GradSampleModule, PrivacyError
from tests import oracle, zoo
from tests.dropin.setting import classify, clipped_sum, mlp, private, records, train

pytestmark = pytest.mark.filterwarnings("ignore::dpadv.gradients.SlowPathWarning")


def with_shared(*shape):
    return zoo.Net(lambda m, x: (m.a(x), m.w.exp()), a=nn.Linear(6, 3), w=torch.zeros(shape))


@pytest.mark.parametrize(
    ("shape", "loss"),
    [
        ((), lambda out, shared, y: F.cross_entropy(out / shared, y)),
        ((), lambda out, shared, y: F.cross_entropy(out, y) * shared),
        ((), lambda out, shared, y: (F.cross_entropy(out, y) + shared).log()),
        ((1,), lambda out, shared, y: (out + shared).square().mean()),
        ((3, 3), lambda out, shared, y: F.cross_entropy(out @ shared, y)),
        ((3,), lambda out, shared, y: shared[y].mean()),
        ((3,), lambda out, shared, y: (shared * y.bincount(minlength=3)).mean()),
    ],
)
def test_an_output_that_the_batch_shares_cannot_meet_the_data(shape, loss):
    with pytest.raises(PrivacyError, match="several records"):
        train(*private(with_shared(*shape), batch_size=48), loss=lambda m, x, y: loss(*m(x), y))


def test_an_output_that_the_batch_shares_can_be_added_to_the_loss():
    def loss(model, x, y):
        out, shared = model(x)
        assert shared.shape == (1,)
        return (F.cross_entropy(out, y) + 0.5 * shared.sum()) / 2

    model, batch = with_shared(1), records(10).tensors
    bound, expected = oracle.clip_half(oracle.example_grads(model, loss, *batch))
    oracle.assert_same(clipped_sum(model, loss, *batch, max_grad_norm=bound), expected, 1e-4)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_sums_means_and_parameters_keep_their_values(reduction):
    plain = zoo.Net(lambda m, x: (m.a(x).exp().sum(), m.a(x).exp().mean(), m.a.bias * 2), a=nn.Linear(4, 2))
    model, x = GradSampleModule(copy.deepcopy(plain), loss_reduction=reduction), torch.randn(7, 4)
    torch.testing.assert_close(model(x), plain(x))
    made = private(plain, TensorDataset(x), 7, loss_reduction=reduction)
    with pytest.raises(PrivacyError, match="loss_reduction"):
        train(*made, loss=lambda m, x: m(x)[reduction == "sum"])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("in_model", [False, True])
def test_in_bfloat16_a_gradient_does_not_depend_on_the_batch_size(autocast, in_model):
    plain = zoo.Net(lambda m, x, y: F.cross_entropy(m.a(x), y) if in_model else m.a(x), a=nn.Linear(6, 3))
    dtype = torch.float32 if autocast else torch.bfloat16

    def first_gradient(size):
        model, y = GradSampleModule(copy.deepcopy(plain).to(dtype)), torch.zeros(size, dtype=torch.long)
        with torch.autocast("cpu", enabled=autocast):
            out = model(torch.full((size, 6), 0.1, dtype=dtype), y)
            (out if in_model else F.cross_entropy(out, y)).backward()
        return model.per_example_grads()["a.bias"][0]

    assert len(torch.stack([first_gradient(size) for size in range(250, 262)]).unique(dim=0)) == 1


def test_parts_of_a_bfloat16_model_can_be_chained():
    model = GradSampleModule(mlp().bfloat16())
    model._module[2](model._module[0](torch.ones(3, 6).bfloat16())).mean().backward()
    assert model.per_example_grads()["0.weight"].any()


class Tokens(nn.Module):
    def forward(self, logits, labels):
        return F.cross_entropy(logits, labels)


@pytest.mark.parametrize("kind", [nn.CrossEntropyLoss, Tokens])
@pytest.mark.parametrize("size", [1, 2, 4, 5])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda out, y: (out.reshape(-1, 5), y.T.reshape(-1)),
        lambda out, y: (out.permute(0, 2, 1), y.T),
        lambda out, y: (out.permute(1, 2, 0), y),
        lambda out, y: ((2 * out).transpose(0, 1)[:, :-1].contiguous().view(-1, 5), y[:, 1:].flatten()),
        lambda out, y: (out[0], y[:, 0]),
    ],
)
def test_a_criterion_finds_each_examples_tokens_whatever_the_sizes(arrange, batch_first, size, kind):
    model = zoo.Net(lambda m, ids: m.table(ids.T if batch_first else ids), table=nn.Embedding(9, 5))  # [T, B, V]
    ids = torch.randint(9, (size, 4))
    labels = torch.randint(5, (size, 4)).masked_fill(torch.arange(4) > 1 + torch.arange(size)[:, None] % 3, -100)
    criterion = kind()

    def loss(criterion, m, ids, labels):
        return criterion(*arrange(m(ids if batch_first else ids.T), labels))

    bound, expected = oracle.clip_half(oracle.example_grads(model, functools.partial(loss, kind()), ids, labels))
    options = {"criterion": criterion, "max_grad_norm": bound, "batch_first": batch_first}
    oracle.assert_same(clipped_sum(model, functools.partial(loss, criterion), ids, labels, **options), expected, 1e-4)


def test_a_criterion_is_checked_where_it_cannot_tell_whose_rows_it_has():
    criterion = Tokens()

    def two_views(m, x, y):
        return criterion(torch.cat([m(x), m(-x)]), y.repeat(2))

    model, batch = mlp(), records(10).tensors
    bound, expected = oracle.clip_half(oracle.example_grads(model, two_views, *batch))
    oracle.assert_same(clipped_sum(model, two_views, *batch, criterion=criterion, max_grad_norm=bound), expected, 1e-4)
    with pytest.raises(PrivacyError, match="several records"):
        train(*private(criterion=criterion, batch_size=48), loss=lambda m, x, y: criterion(m(x)[y > 0], y[y > 0]))


@pytest.mark.parametrize("slow", [False, True])
def test_class_weights_inside_the_model_do_not_cancel(slow):
    weights, (x, y) = torch.tensor([10.0, 1, 1]), records(9).tensors

    def forward(m, x, y):
        return F.cross_entropy(m.a(x + 0 * x.sum().item() if slow else x), y, weights)

    model = zoo.Net(forward, a=nn.Linear(6, 3))
    bound, expected = oracle.clip_half(
        oracle.example_grads(model, lambda m, x, y: weights[y] * classify(m.a, x, y), x, y)
    )
    oracle.assert_same(clipped_sum(model, lambda m, x, y: m(x, y), x, y, max_grad_norm=bound), expected, 1e-4)


@pytest.mark.parametrize("read", [lambda x: None, lambda x: bool(x.isfinite().all()), lambda x: x.sum().item()])
def test_a_loss_term_left_on_the_module_is_refused_and_not_dropped(read):
    def forward(m, x):
        read(x)
        m.kl = m.a(x).square().mean()
        return m.a(x)

    plain = zoo.Net(forward, a=nn.Linear(6, 3))
    plain.kl = 0
    made = private(plain)
    train(*made)
    with pytest.raises(PrivacyError, match="Return it from forward"):
        train(*made, loss=lambda m, x, y: classify(m, x, y) + plain.kl)
    copy.deepcopy(plain)


def test_the_number_of_physical_batches_does_not_reveal_a_batchs_size():
    _, optimizer, loader = private(dataset=records(640), batch_size=64)
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=16, optimizer=optimizer) as pieces:
        epochs = [[len(x) for x, _ in pieces] for _ in range(5)]
    assert {len(sizes) for sizes in epochs} == {len(pieces)}
    assert max(map(max, epochs)) <= 16 and len(set(map(sum, epochs))) > 1


@pytest.mark.filterwarnings("ignore:optimizer contains")
def test_a_parameter_listed_twice_is_refused():
    model = mlp()
    with pytest.raises(PrivacyError, match="twice"):
        private(model, optimizer=torch.optim.SGD([*model.parameters(), model[0].weight]))
