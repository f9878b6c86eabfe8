"""A record's gradient is the one that it would have had if it had been collated alone."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate

from dpadv import BatchMemoryManager, PrivacyEngine, PrivacyError
from dpadv.gradients import SlowPathWarning
from tests import oracle, zoo
from tests.dropin.setting import classify, private, records, train

ce = F.cross_entropy


def texts(count=12):
    return [(torch.randint(1, 9, (2 + 3 * row % 7,)), row % 3) for row in range(count)]


def padded(rows):
    return pad_sequence([ids for ids, _ in rows], batch_first=True), torch.tensor([label for _, label in rows])


def padded_on_the_left(rows):
    ids, labels = padded([(ids.flip(0), label) for ids, label in rows])
    return ids.flip(1), labels


def sorted_with_lengths(rows):
    rows.sort(key=lambda row: -len(row[0]))
    return *padded(rows), [len(ids) for ids, _ in rows]


def cut_to_the_shortest(rows):
    shortest = min(len(ids) for ids, _ in rows)
    return padded([(ids[:shortest], label) for ids, label in rows])


def padded_to_ten(rows):
    return padded([(F.pad(ids, (0, 10 - len(ids))), label) for ids, label in rows])


def masked_up_to_the_longest(m, ids, y):
    lengths = (ids > 0).sum(1)
    mask = torch.arange(lengths.max()) < lengths[:, None]
    return ce((m(ids) * mask[..., None]).sum(1) / lengths[:, None], y)


def trimmed_to_the_longest(m, ids, y):
    return ce(m(ids[:, : (ids > 0).sum(1).max()]).mean(1), y)


def net(forward):
    return zoo.Net(forward, table=nn.Embedding(9, 9), lstm=nn.LSTM(9, 9, batch_first=True), head=nn.Linear(9, 3))


def masked_mean(m, ids):
    mask = (ids > 0)[..., None]
    return m.head((m.table(ids) * mask).sum(1) / mask.sum(1))


def packed(m, ids, lengths):
    return m.head(m.lstm(pack_padded_sequence(m.table(ids), lengths, batch_first=True))[1][0][0])


def tokens(m, ids):
    return m.lstm(m.table(ids))[0]


def next_token(m, ids, y):
    return ce(m(ids)[:, :-1].reshape(-1, 9), ids[:, 1:].reshape(-1), ignore_index=0)


def over_the_length(m, ids, y):
    rows, length = ids.shape
    return (m(ids).square().sum(2) * (ids > 0)).sum() / float(length) / rows


# The model, the loss, the collate function, and whether the padding reaches the gradient.
CASES = {
    "mean over time": (lambda m, ids: m.head(m.table(ids).mean(1)), classify, padded, True),
    "last state": (lambda m, ids: m.head(m.lstm(m.table(ids))[1][0][0]), classify, padded, True),
    "maximum": (lambda m, ids: m.head(m.table(ids).amax(1)), classify, padded, True),
    "left padding": (tokens, lambda m, ids, y: ce(m(ids)[:, -1], y), padded_on_the_left, True),
    "mean in the loop": (tokens, lambda m, ids, y: ce(m(ids).mean(1), y), padded, True),
    "padding in the loss": (
        tokens,
        lambda m, ids, y: ce(m(ids).view(len(y) * ids.size(1), 9), ids.view(-1)),
        padded,
        True,
    ),
    "divided by the length": (tokens, over_the_length, padded, True),
    "squeezed": (
        lambda m, ids: m.head(m.table(ids).mean(1))[:, :1],
        lambda m, ids, y: F.mse_loss(m(ids).squeeze().view(-1).float(), y.float()),
        padded,
        True,
    ),
    "cut to the shortest": (masked_mean, classify, cut_to_the_shortest, True),
    "trimmed in the loop": (tokens, trimmed_to_the_longest, padded_to_ten, True),
    "mask up to the longest": (tokens, masked_up_to_the_longest, padded, False),
    "masked mean": (masked_mean, classify, padded, False),
    "ignored tokens": (tokens, next_token, padded, False),
    "packed": (packed, lambda m, ids, y, lengths: ce(m(ids, lengths), y), sorted_with_lengths, False),
    "lengths as a list": (
        packed,
        lambda m, ids, y, _: ce(m(ids, (ids > 0).sum(1).tolist()), y),
        sorted_with_lengths,
        False,
    ),
}


def one_step(model, loss, dataset, collate, workers=0, physical=None, **options):
    model = copy.deepcopy(model)
    loader = DataLoader(dataset, len(dataset), collate_fn=collate, num_workers=workers)
    wrapped, optimizer, loader = private(model, loader=loader, **options)
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=physical or 99, optimizer=optimizer) as batches:
        train(wrapped, optimizer, batches, loss=loss)
    return {name: param.grad.double() * len(dataset) for name, param in model.named_parameters()}


def alone(model, loss, dataset, collate):
    each = [
        oracle.example_grads(model, lambda m, _, row=row: loss(m, *collate([row])), torch.zeros(1)) for row in dataset
    ]
    return oracle.clip_half({name: torch.cat([grads[name] for grads in each]) for name in each[0]})


@pytest.mark.parametrize("name", CASES)
def test_equals_each_record_collated_alone(name):
    forward, loss, collate, matters = CASES[name]
    model, dataset = net(forward), texts()
    bound, expected = alone(model, loss, dataset, collate)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        oracle.assert_same(one_step(model, loss, dataset, collate, max_grad_norm=bound), expected, 1e-4)
    assert any("Padding" in str(warning.message) for warning in caught) == matters


@pytest.mark.filterwarnings("ignore::dpadv.gradients.SlowPathWarning")
@pytest.mark.parametrize("options", [{"workers": 1}, {"physical": 5}])
def test_in_workers_and_physical_batches(options):
    model, dataset = net(CASES["mean over time"][0]), texts()
    bound, expected = alone(model, classify, dataset, padded)
    oracle.assert_same(one_step(model, classify, dataset, padded, max_grad_norm=bound, **options), expected, 1e-4)


@pytest.mark.filterwarnings("ignore::dpadv.gradients.SlowPathWarning")
@pytest.mark.parametrize("bound", [1e-3, 1.0])
def test_one_long_record_moves_the_sum_by_at_most_c(bound):
    model, dataset = net(CASES["mean over time"][0]), [(torch.ones(80, dtype=torch.long), 0), *texts(30)]

    def moved(**options):
        sums = (
            one_step(model, classify, rows, padded, max_grad_norm=bound, **options) for rows in (dataset, dataset[1:])
        )
        return torch.sub(*map(oracle.flat, sums)).norm() / bound

    assert moved() <= 1 + 1e-4 and moved(check_loop=False) > 2


def test_a_model_with_dropout_that_masks_its_padding_stays_fast():
    model = net(lambda m, ids: F.dropout(masked_mean(m, ids), 0.5, m.training))
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowPathWarning)
        train(*private(model, loader=DataLoader(texts(100), 10, collate_fn=padded)))


def standardised(rows):
    x, y = default_collate(rows)
    return (x - x.mean(0)) / (x.std(0, correction=0) + 1), y


def by_the_maximum(rows):
    x, y = default_collate(rows)
    x[:, 0] = 1
    return x / x.max(), y


def mixup(rows):
    x, y = default_collate(rows)
    share = np.random.beta(2, 2) if np.random.rand() < 0.9 else 1
    return share * x + (1 - share) * x[torch.randperm(len(x))], y


def by_the_size(rows):
    x, y = default_collate(rows)
    return x / len(rows), y


@pytest.mark.parametrize("collate", [standardised, by_the_maximum, mixup, by_the_size])
def test_a_collate_function_that_mixes_records_is_refused(collate):
    with pytest.raises(PrivacyError, match="collate function"):
        train(*private(loader=DataLoader(records(), 48, collate_fn=collate)))


def with_extras(rows):
    x, y = default_collate(rows)
    noisy = x + 0.1 * torch.randn(x.shape)
    extras = {
        "names": [f"class {label}" for label in y.tolist()],
        "sizes": (y + 1).tolist(),
        "total": int(y.sum()) + 1000,
    }
    return noisy.numpy(), y, extras | {"weights": torch.tensor([1.0, 2.0, 3.0])}


def test_a_batchs_arrays_lists_and_counts_may_be_logged_but_not_divided_by():
    def sound(model, x, y, extras):
        print(extras["total"], extras["names"], sum(extras["sizes"]))
        losses = ce(model(torch.from_numpy(x).float()), y, reduction="none") * extras["weights"][y]
        return (losses / torch.tensor(extras["sizes"])).sum() / len(extras["names"])

    made = private(loader=DataLoader(records(96), 24, collate_fn=with_extras))
    train(*made, loss=sound)
    for coupled in (
        lambda m, x, y, extras: sound(m, x, y, extras) * len(y) / extras["total"],
        lambda m, x, y, extras: sound(m, x, y, extras) * len(y) / sum(extras["sizes"]),
        lambda m, x, y, extras: classify(m, torch.from_numpy(x - x.mean(0)), y),
    ):
        with pytest.raises(PrivacyError, match="left the batch"):
            train(*made, loss=coupled)


class Stacking(Dataset):
    def __init__(self):
        self.x, self.y = records(24).tensors

    def __len__(self):
        return len(self.x)

    def __getitems__(self, indices):
        return self.x[indices], self.y[indices]


def test_a_data_set_may_stack_its_own_records():
    engine = PrivacyEngine()
    made = private(loader=DataLoader(Stacking(), 2, collate_fn=tuple), engine=engine)
    train(*made, epochs=3)
    assert len(engine.accountant) == 36
    with pytest.raises(PrivacyError, match="several records"):
        train(*made, epochs=3, loss=lambda m, x, y: classify(m, x - x.mean(0), y))
