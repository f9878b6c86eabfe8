"""Small private training set-ups."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dpadv import PrivacyEngine


def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def records(count=48):
    return TensorDataset(torch.rand(count, 6), torch.arange(count) % 3)


def private(model=None, dataset=None, batch_size=12, engine=None, loader=None, optimizer=None, **options):
    model = mlp() if model is None else model
    engine = engine or PrivacyEngine()
    make = engine.make_private_with_epsilon if "epochs" in options else engine.make_private
    return make(
        module=model,
        optimizer=optimizer or torch.optim.SGD(model.parameters(), lr=1.0),
        data_loader=loader or DataLoader(dataset or records(), batch_size=batch_size),
        **{"max_grad_norm": 1.0} | ({} if "epochs" in options else {"noise_multiplier": 0.0}) | options,
    )


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def train(model, optimizer, loader, epochs=1, loss=classify):
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss(model, *batch).backward()
            optimizer.step()


def clipped_sum(model, loss, *batch, **options):
    """What one noiseless step on the whole of `batch` adds up, for a copy of the model."""
    model = copy.deepcopy(model)
    wrapped, optimizer, *_, loader = private(model, TensorDataset(*batch), len(batch[0]), **options)
    train(wrapped, optimizer, loader, loss=loss)
    scale = len(batch[0]) if optimizer.loss_reduction == "mean" else 1
    return {name: param.grad.double() * scale for name, param in model.named_parameters() if param.requires_grad}


def influence(model, loss, *batch, **options):
    """How far the first record moves the sum, in units of C."""
    sums = (clipped_sum(model, loss, *(column[start:] for column in batch), **options) for start in (0, 1))
    with_it, without = (torch.cat([total.flatten() for total in each.values()]) for each in sums)
    return (with_it - without).norm().item() / options.get("max_grad_norm", 1.0)
