"""The same classifier and the same labels, in each form that users give them."""

import copy
from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

KEY = b"k" * 32
Pair = namedtuple("Pair", "hidden logits")


@dataclass
class Result:
    hidden: torch.Tensor
    logits: torch.Tensor


class Wrapped(nn.Module):
    """Returns `finish(logits, hidden)` for a Sequential."""

    def __init__(self, layers, finish):
        super().__init__()
        self.layers, self.finish = layers, finish

    def forward(self, x):
        hidden = self.layers[:-1](x)
        return self.finish(self.layers[-1](hidden), hidden)


def ending(finish):
    return partial(Wrapped, finish=finish)


def in_inference_mode(model):
    with torch.inference_mode():
        return copy.deepcopy(model)


def function_in_training(model):
    parts = {"net": nn.Sequential(model, nn.Dropout()).train()}
    return lambda x: parts["net"](x)


def function_of_frozen(model):
    frozen = in_inference_mode(model)
    return lambda x: frozen(x)


MODELS = {
    "plain": lambda model: model,
    "dict": ending(lambda z, h: {"features": h, "logits": z}),
    "dict with its own names": ending(lambda z, h: {"h": h, "z": z}),
    "tuple": ending(lambda z, h: (z, h)),
    "tuple, features first": ending(lambda z, h: (F.normalize(h), z)),
    "tuple, loss first": ending(lambda z, h: (h.mean(), z, None)),
    "list": ending(lambda z, h: [z, [h, h]]),
    "named tuple": ending(lambda z, h: Pair(h, z)),
    "dataclass": ending(lambda z, h: Result(h, z)),
    "object": ending(lambda z, h: SimpleNamespace(logits=z)),
    "squeezed": ending(lambda z, h: z.squeeze()),
    "1 x 1 map": ending(lambda z, h: z[:, :, None, None]),
    "function": function_in_training,
    "method": lambda model: model.forward,
    "inference mode": in_inference_mode,
    "function, inference mode": function_of_frozen,
}
SEVERAL_CLASSES = MODELS | {
    "softmax": lambda model: nn.Sequential(model, nn.Softmax(1)),
    "log-softmax": ending(lambda z, h: F.log_softmax(z, dim=-1)),
    "log of softmax": ending(lambda z, h: z.softmax(1).log()),
    "guarded log": ending(lambda z, h: torch.log(z.softmax(1) + 1e-8)),
    "own softmax": ending(lambda z, h: z.exp() / z.exp().sum(1, keepdim=True)),
    "logits and softmax": ending(lambda z, h: (z, z.softmax(1))),
}
ONE_LOGIT = MODELS | {
    "flat": ending(lambda z, h: z[:, 0]),
    "sigmoid": lambda model: nn.Sequential(model, nn.Sigmoid()),
    "flat sigmoid": ending(lambda z, h: torch.sigmoid(z).view(-1)),
    "log-sigmoid": ending(lambda z, h: F.logsigmoid(z)),
    "clamped sigmoid": ending(lambda z, h: z.sigmoid().clamp(1e-6, 1 - 1e-6)),
    "own sigmoid": ending(lambda z, h: 1 / (1 + (-z).exp())),
    "column of a softmax": ending(lambda z, h: F.pad(z, (1, 0)).softmax(1)[:, 1]),
}
LABELS = {
    "int32": lambda y: y.int(),
    "uint8": lambda y: y.byte(),
    "float": lambda y: y.float(),
    "bfloat16": lambda y: y.bfloat16(),
    "column": lambda y: y[:, None],
    "float column": lambda y: y[:, None].double(),
    "one-hot": lambda y: F.one_hot(y),
    "float one-hot": lambda y: F.one_hot(y).float(),
    "bool one-hot": lambda y: F.one_hot(y).bool(),
    "list": lambda y: y.tolist(),
    "list of tensors": list,
    "array": lambda y: y.numpy(),
    "uint16 array": lambda y: y.numpy().astype(np.uint16),
    "reversed array": lambda y: y.flip(0).numpy()[::-1],
    "one-hot array": lambda y: F.one_hot(y).double().numpy(),
}
BINARY_LABELS = LABELS | {"bool": lambda y: y.bool(), "bool list": lambda y: y.bool().tolist()}


def problem(outputs, count=60):
    """A linear classifier in two layers, inputs, and labels of which it gets a tenth wrong."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 2 if outputs > 1 else 8), nn.Linear(2 if outputs > 1 else 8, outputs))
    x = torch.randn(count, 20)
    with torch.no_grad():
        model[1].bias -= model(x).mean(0)
        y = model(x).argmax(1) if outputs > 1 else (model(x)[:, 0] > 0).long()
    y[::10] = (y[::10] + 1) % max(2, outputs)
    return model, x, y


def weights(model):
    return (model[1].weight @ model[0].weight).detach()


def fgsm(model, x, loss, radius=0.1):
    """FGSM as a paper writes it."""
    leaf = x.clone().requires_grad_()
    return x + radius * torch.autograd.grad(loss(model(leaf)), leaf)[0].sign()
