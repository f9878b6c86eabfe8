from dataclasses import replace

import numpy as np
import pytest

from dpadv.audit.intervals import proportion
from dpadv.audit.membership import grade_attacks
from dpadv.audit.robustness import AutoAttackResult, Robustness
from dpadv.audit.verdict import judge

HALF = proportion(500, 1000)
ROBUSTNESS = Robustness({"radius": 0.1}, 1000, HALF, HALF, HALF, 500, [], None, "it was left out")


def attacked(shift):
    scores = np.random.default_rng(0).normal([shift, 0], size=(2000, 2))
    return grade_attacks({"loss": scores.ravel()}, np.zeros(4000, dtype=int), 1)


@pytest.mark.parametrize(
    ("shift", "epsilon", "tone"),
    [(0, None, "good"), (0, 1.0, "good"), (0.5, None, "bad"), (0.5, 1.0, "open"), (3, 1.0, "bad")],
)
def test_a_private_model_fails_only_for_leaking_more_than_its_epsilon_allows(shift, epsilon, tone):
    verdict = judge(attacked(shift), ROBUSTNESS, {}, epsilon=epsilon, delta=epsilon and 1e-5)
    assert verdict.findings[1].tone == tone
    assert verdict.leak_detected is (shift > 0)


def test_gradient_masking_is_an_alarm():
    masked = replace(ROBUSTNESS, autoattack=AutoAttackResult(1000, ["square"], proportion(0, 1000), HALF, True))
    finding = judge(attacked(0), masked, {}, epsilon=None, delta=None).findings[2]
    assert (finding.tone, finding.headline[:16]) == ("bad", "Gradient masking")
