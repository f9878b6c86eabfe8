"""Tiny data that a model can learn by heart in a moment."""

import itertools
import json
import os
import signal
from html.parser import HTMLParser

import torch
from torch import nn

from dpadv.audit.options import AuditOptions
from dpadv.audit.run import audit_run
from dpadv.data import Data, Split
from dpadv.training import Recipe

QUICK = AuditOptions(references=2, input_canaries=40, gradient_canaries=200, autoattack=0, restarts=1)
NO_TRAINING = AuditOptions(references=0, input_canaries=0, gradient_canaries=0, autoattack=0, restarts=1)


def noise_data(train=160, test=160, classes=("a", "b", "c", "d"), seed=0):
    generator = torch.Generator().manual_seed(seed)
    splits = [
        Split.from_tensors(torch.rand(count, 1, 8, 8, generator=generator), torch.arange(count) % len(classes))
        for count in (train, test)
    ]
    return Data(*splits, classes)


def mlp(num_classes=4):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, num_classes))


def quick_recipe(strategy="none", **changes):
    return Recipe(strategy=strategy, epochs=2, batch_size=16, attack={"radius": 0.01, "steps": 2}).replace(**changes)


def memorising_recipe(strategy="none", **changes):
    settings = {"model": "tests.audit.helpers:mlp", "optimizer": "adam", "learning_rate": 0.01, "batch_size": 80}
    return quick_recipe(strategy, **{**settings, "epochs": 60, **changes})


def strict_json(path):
    def refuse(constant):
        raise AssertionError(f"{path} holds {constant}")

    return json.loads(path.read_text(), parse_constant=refuse)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += f" {data}"


def audit_until_killed(folder, writes):
    """For a child process, which dies in the middle of writing its `writes`-th file."""
    counter = itertools.count(1)
    os.fsync = lambda _: next(counter) == writes and os.kill(os.getpid(), signal.SIGKILL)
    torch.set_num_threads(1)
    audit_run(folder, QUICK, data=noise_data())
