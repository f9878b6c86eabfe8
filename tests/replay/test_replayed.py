"""A recording gives what an ordinary step gives, or is not used."""

import abc
import cProfile
import doctest
import itertools
import os
import random
import sys
import time
import types
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dpadv.gradients import example_gradients
from dpadv.privacy.clipping import Clipping, zero_sum
from dpadv.privacy.randomness import secret_rng
from dpadv.replay import Replayed, ReplayMismatch, ReplayWarning, op_list, replayed
from dpadv_kernels import KernelMismatch
from tests import zoo

pytestmark = pytest.mark.filterwarnings("ignore::dpadv.replay.ReplayWarning")
SETTLED = 6  # calls, by which a recording is in use


class Step:
    """Clips a batch through `Replayed` and in the ordinary way, under the same key."""

    def __init__(self, model, **options):
        self.model, self.python_runs, self.keys = model, 0, itertools.count()
        self.params = [param for param in model.parameters() if param.requires_grad]
        self.sums = [zero_sum(param) for param in self.params]
        self.replayed = Replayed(self.ordinary, model, lambda: self.sums, **options)

    def ordinary(self, *batch):
        self.python_runs += 1
        grads = example_gradients(self.model, lambda *one: zoo.loss(self.model(*one[:-1]), one[-1]), *batch)
        Clipping(0.5).add(grads, self.params, self.sums)

    def result(self, step, key, batch):
        for total in self.sums:
            total.zero_()
        with secret_rng(key):
            step(*batch)
        return torch.cat([total.flatten() for total in self.sums])

    def compare(self, *batch):
        """Assert that the two ways agree to the last bit, and return whether the step was replayed."""
        batch, key = batch or (torch.randn(5, 4), torch.randn(5, 1)), next(self.keys).to_bytes(32)
        before = self.python_runs
        actual = self.result(self.replayed, key, batch)
        was_replayed = self.python_runs == before
        assert torch.equal(actual, self.result(self.ordinary, key, batch))
        return was_replayed

    def settle(self, *batch, calls=SETTLED):
        return [self.compare(*batch) for _ in range(calls)][-1]


def test_the_docstrings_example():
    assert doctest.testmod(replayed).failed == 0


# These branch on their data: Hugging Face's models ask whether the attention mask hides anything.
BRANCHING = {"branch on data", "standardised conv, in a branch", "gpt-2", "bert", "lora"}


@pytest.mark.parametrize("name", zoo.FAST)
def test_the_zoo_is_replayed_exactly(name, monkeypatch):
    monkeypatch.setattr(replayed, "_LARGE", torch.inf)
    model, inputs, targets = zoo.build(name)
    step = Step(model, exact=True)
    for _ in range(SETTLED - 1):
        step.replayed(*inputs, targets)
    with torch.no_grad():
        step.params[0].mul_(1.5)
    assert step.compare(*(column.flip(0) for column in inputs), targets) or name in BRANCHING


GAIN, OPTIONS = 1.0, {"gain": 1.0}
settings = types.ModuleType("settings")
settings.gain = 1.0


@dataclass(slots=True)
class Config:
    gain: float = 1.0


def helper(x):
    return x * GAIN


class Changeable(nn.Module):
    gain_of_class = 1.0

    def __init__(self):
        super().__init__()
        self.a, self.act, self.drop, self.b = nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, 2)
        self.gain, self.table, self.config, self.array = 1.0, {"gains": [1.0]}, Config(), np.ones(1)
        self.register_buffer("scale", torch.ones(()))
        captured = 1.0

        def set_captured(value):
            nonlocal captured
            captured = value

        self.closure, self.set_captured = (lambda x: x * captured), set_captured

    def forward(self, x):
        gain = self.gain * self.gain_of_class * self.table.get("gains", [3])[0] * self.config.gain
        gain *= float(self.array[0]) * OPTIONS["gain"] * settings.gain * float(os.environ.get("TEST_GAIN", 1))
        return self.b(self.drop(F.relu(self.act(helper(self.closure(self.a(x * gain * self.scale)))) + 0.5)))


def doubled(module, inputs, output):
    return 2 * output


def add_global_hook(patch):
    patch.setitem(nn.modules.module._global_forward_hooks, -1, doubled)


CHANGES = {
    "attribute": lambda m, _: setattr(m, "gain", 2.0),
    "class attribute": lambda m, patch: patch.setattr(Changeable, "gain_of_class", 2.0),
    "list in a dict": lambda m, _: m.table["gains"].insert(0, 2.0),
    "renamed key": lambda m, _: m.table.update(other=m.table.pop("gains")),
    "slot": lambda m, _: setattr(m.config, "gain", 2.0),
    "array": lambda m, _: m.array.fill(2),
    "closure": lambda m, _: m.set_captured(2.0),
    "global of a helper": lambda m, patch: patch.setitem(globals(), "GAIN", 2.0),
    "global dict": lambda m, patch: patch.setitem(OPTIONS, "gain", 2.0),
    "attribute of a Python module": lambda m, patch: patch.setattr(settings, "gain", 2.0),
    "environment": lambda m, patch: patch.setenv("TEST_GAIN", "2"),
    "patched function": lambda m, patch: patch.setattr(F, "relu", F.gelu),
    "patched layer class": lambda m, patch: patch.setattr(nn.Tanh, "forward", lambda _, x: x.sin()),
    "patched forward": lambda m, _: setattr(m.act, "forward", torch.sin),
    "swapped layer": lambda m, _: setattr(m, "act", nn.Sigmoid()),
    "swapped class": lambda m, _: setattr(m.act, "__class__", nn.Sigmoid),
    "dropout rate": lambda m, _: setattr(m.drop, "p", 0.6),
    "eval mode": lambda m, _: m.eval(),
    "hook": lambda m, _: m.a.register_forward_hook(doubled),
    "global hook": lambda m, patch: add_global_hook(patch),
    "new data": lambda m, _: setattr(m.a.weight, "data", torch.randn(6, 4)),
    "new buffer": lambda m, _: setattr(m, "scale", torch.tensor(2.0)),
    "frozen layer": lambda m, _: m.a.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_gets_an_ordinary_step_and_then_a_fresh_recording(change, monkeypatch):
    step = Step(Changeable())
    assert step.settle()
    CHANGES[change](step.model, monkeypatch)
    assert not step.compare()
    assert step.settle()


def test_new_values_in_the_same_tensors_need_no_fresh_recording():
    step = Step(Changeable())
    assert step.settle()
    step.model.load_state_dict(Changeable().state_dict() | {"scale": torch.tensor(3.0)})
    assert step.compare()


def test_asking_an_abstract_class_about_a_new_type_needs_no_fresh_recording():
    model = Changeable()
    model.kind = abc.ABCMeta("Kind", (), {})
    step = Step(model)
    assert step.settle() and not isinstance(step, model.kind) and step.compare()


def test_autocast_and_each_shape_get_their_own_recording():
    step = Step(Changeable())
    assert step.settle()
    with torch.autocast("cpu", torch.bfloat16):
        assert not step.compare() and step.settle()
    assert not step.compare(torch.randn(3, 4), torch.randn(3, 1)) and step.compare()


def test_a_large_step_on_a_cpu_is_recorded_only_in_a_long_run():
    model, runs = nn.Linear(400, 400).requires_grad_(False), []
    step = Replayed(lambda x: (model(x), runs.append(x))[0], model)
    ordinary = [(step(x), runs[-1] is x)[1] for x in torch.randn(210, 1, 400)]
    assert ordinary == [True] * 201 + [False] * 9


def test_many_shapes_keep_few_recordings():
    model = nn.Linear(4, 2).requires_grad_(False)
    predict = Replayed(model, model)
    for rows in range(1, 100):
        predict(torch.randn(rows, 4))
    assert len(predict._recordings) == replayed._MAX_SHAPES


def count(m, x):
    m.calls += 1
    return x * m.calls


def count_in_a_tensor(m, x):
    return x * m.ticks.add_(1)


UNRECORDABLE = {
    "branch": (lambda m, x: x if x.sum() > 0 else -x, "depends on a tensor's values"),
    "mask": (lambda m, x: x * x[x > 0].sum(), "depends on a tensor's values"),
    "item of a weight": (lambda m, x: x * m.a.bias[0].item(), "depends on a tensor's values"),
    "tolist": (lambda m, x: x * x.tolist()[0][0], r"tolist\(\)"),
    "numpy": (lambda m, x: x * float(np.asarray(x.detach()).max()), r"numpy\(\)"),
    "random": (lambda m, x: x * random.random(), "random.random"),
    "rare random branch": (lambda m, x: -x if random.uniform(0, 1) < 1e-9 else x, "random.random"),
    "numpy's global generator": (lambda m, x: x * np.random.rand(), "NumPy|numpy.random"),
    "fresh generator": (lambda m, x: x * np.random.default_rng().random(), "SystemRandom|urandom|numpy.random"),
    "clock": (lambda m, x: x * (time.time() % 1), "time.time"),
    "counter": (count, "changes Python state"),
    "counter in a tensor": (count_in_a_tensor, "writes to a tensor"),
    "list": (lambda m, x: m.seen.append(1) or x, "changes Python state"),
}


@pytest.mark.parametrize("name", UNRECORDABLE)
def test_what_a_replay_would_miss_takes_ordinary_steps_and_says_so_once(name):
    forward, cause = UNRECORDABLE[name]
    model, runs = zoo.Net(forward, a=nn.Linear(4, 4)), []
    model.calls, model.seen, model.ticks = 0, [], torch.zeros(())
    step = Replayed(lambda x: (model(x), runs.append(x))[0], model)
    with pytest.warns(ReplayWarning, match=cause) as caught:
        for x in torch.randn(30, 2, 4):
            step(x)
            assert runs[-1] is x
    assert len(caught) == 1 and model.calls in (0, 30) and len(model.seen) in (0, 30) and model.ticks in (0, 30)


@pytest.mark.parametrize("source", [random.Random(), np.random.default_rng(), itertools.count(), torch.Generator()])
def test_a_model_with_a_generator_of_its_own_is_not_replayed(source):
    model = nn.Linear(4, 2)
    model.source = source
    with pytest.warns(ReplayWarning, match="cannot be watched"):
        assert not Step(model).settle()


def test_a_constant_made_in_the_step_can_be_written_to():
    assert Step(zoo.Net(lambda m, x: m.a(x) * torch.tensor([1.0, 2.0]).add_(1), a=nn.Linear(4, 2))).settle(calls=9)


def test_recording_sees_no_real_input_and_leaves_sums_buffers_and_generators_alone():
    def run(wrap):
        torch.manual_seed(0)
        model, total = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).requires_grad_(False), torch.zeros(4)
        step = wrap(lambda x: (total.add_(model(x).sum(0)), given.append(x.clone()))[0], model, lambda: [total])
        for x in 5 + torch.rand(9, 3, 4):
            step(x)
        return torch.cat([total, model[0].running_mean, torch.rand(1)])

    given = []
    actual = run(Replayed)
    assert [bool(x.min() > 1) for x in given] == [True] * 4 + [False] * 2
    assert torch.equal(actual, run(lambda step, *_: step))


def test_a_wrong_recording_stops_the_step_with_the_sums_as_they_were(monkeypatch):
    step, record = Step(Changeable()), op_list.OpList.record

    def record_twice_over(ops, work):
        replay = record(ops, work)
        return lambda: (replay(), replay())[0]

    monkeypatch.setattr(op_list.OpList, "record", record_twice_over)
    step.settle(calls=4)
    before = [total.clone() for total in step.sums]
    with pytest.raises(ReplayMismatch, match="cuda_graphs=False"):
        step.replayed(torch.randn(5, 4), torch.randn(5, 1))
    assert all(map(torch.equal, step.sums, before))


def test_a_model_that_keeps_changing_is_seldom_recorded():
    model, runs = nn.Linear(4, 2).requires_grad_(False), []
    step = Replayed(lambda x: (model(x), runs.append(1))[0], model)
    for call in range(300):
        model.phase = call // 6
        step(torch.randn(3, 4))
    assert len(runs) < 310


def test_a_profiler_goes_on_after_a_watched_step():
    with cProfile.Profile():
        before = sys.getprofile()
        assert Step(Changeable()).settle()
        assert sys.getprofile() is before


def test_a_wrong_kernel_is_not_taken_for_a_fault_of_the_recording(monkeypatch):
    monkeypatch.setattr(op_list.OpList, "record", mock.Mock(side_effect=KernelMismatch))
    with pytest.raises(KernelMismatch):
        Step(Changeable()).settle()
