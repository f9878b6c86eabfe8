from dataclasses import asdict

import pytest

from dpadv.audit import run_study
from dpadv.audit.intervals import proportion
from dpadv.audit.study import compare
from dpadv.training import STRATEGIES
from tests.audit.helpers import NO_TRAINING, noise_data, quick_recipe


def test_recipes_that_cannot_be_compared_or_trained_are_refused_before_any_training(tmp_path):
    recipes = {name: quick_recipe(name) for name in STRATEGIES}
    for change, message in (
        ({"attack": {"radius": 0.5}}, "different evaluation attacks"),
        ({"batch_size": 999}, "999"),
    ):
        with pytest.raises(ValueError, match=message):
            run_study(recipes | {"dp-adv": recipes["dp-adv"].replace(**change)}, noise_data(), tmp_path, NO_TRAINING)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("right", "headline"), [(510, "There is no sign"), (600, "dp-adv leaks more than dp.")])
def test_the_comparison_follows_the_intervals(right, headline):
    def verdict(attack, robust):
        shares = {"attack_accuracy": attack, "robust_accuracy": robust}
        return {"findings": []} | {name: asdict(proportion(count, 1000)) for name, count in shares.items()}

    leak, gain, cost = compare({"adv": verdict(500, 700), "dp": verdict(500, 390), "dp-adv": verdict(right, 400)})
    assert leak.headline.startswith(headline)
    assert "does not measurably change" in gain.headline
    assert cost.headline == "Privacy lowers robust accuracy."
