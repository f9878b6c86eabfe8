import base64
from dataclasses import asdict

import numpy as np

from dpadv.audit.intervals import proportion
from dpadv.audit.report.plots import per_class_bars, running_mean


def test_the_running_mean_spans_ten_epochs_and_does_not_lag():
    np.testing.assert_allclose(running_mean(np.arange(30.0)), np.arange(30))
    assert running_mean(np.eye(30)[15]).max() == 0.1


def test_of_many_classes_the_leakiest_are_drawn():
    rows = [None] + [{"accuracy": asdict(proportion(500 + number, 1000))} for number in range(1, 100)]
    svg = base64.b64decode(per_class_bars([f"class {n}." for n in range(100)], {"attack": rows}).partition(",")[2])
    assert [number for number in range(100) if f"class {number}.".encode() in svg] == list(range(80, 100))
