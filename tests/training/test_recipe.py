from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpadv.attacks import FGSM, PGD
from dpadv.training import STRATEGIES, Recipe
from dpadv.training.plan import make_plan
from dpadv.training.recipe_files import shipped_recipe

SHIPPED = sorted(file.name.split(".")[:2] for file in (files("dpadv.training") / "recipes").iterdir())
PAPER = {"mnist": (1, 25, 0.02, 0.25), "fashion-mnist": (1, 15, 0.02, 0.15), "cifar10": (3, 10, 2 / 255, 8 / 255)}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("data", "name"), SHIPPED)
def test_a_copy_of_a_shipped_recipe_equals_it(tmp_path, data, name, strategy):
    # As Notepad saves it.
    (tmp_path / "mine.toml").write_text(shipped_recipe(name, data), encoding="utf-8-sig", newline="\r\n")
    recipe = Recipe.load(name, data, strategy=strategy)
    assert Recipe.load(tmp_path / "mine.toml", strategy=strategy) == recipe
    assert Recipe(**recipe.model_dump(mode="json")) == recipe and recipe.strategy == strategy


@pytest.mark.parametrize(("data", "name"), [(data, name) for data, name in SHIPPED if data in PAPER])
def test_the_papers_budget_and_attack(data, name):
    recipe = Recipe.load(name, data)
    assert (recipe.epsilon, recipe.attack.steps, recipe.attack.step_size, recipe.attack.radius) == PAPER[data]
    assert recipe.delta == (1e-3 if name == "paper" else 1e-5)


def test_overrides_beat_strategy_tables_which_beat_the_rest(tmp_path):
    path = tmp_path / "r.toml"
    path.write_text("epochs = 1\nwidth = 2\nattack.steps = 3\n[adv]\nepochs = 4\nwidth = 5\nattack.restarts = 6\n")
    recipe = Recipe.load(path, strategy="adv", epochs=7)
    assert (recipe.epochs, recipe.width, recipe.attack.steps, recipe.attack.restarts) == (7, 5, 3, 6)
    assert Recipe.load(path).width == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epoch = 3", "unknown key 'epoch': did you mean 'epochs'"),
        ("[attack]\nradios = 0.1", "unknown key 'attack.radios': did you mean 'radius'"),
        ("[none]\nlearningrate = 1", "did you mean 'learning_rate'"),
        ("[dp_adv]\nepochs = 1", "unknown key 'dp_adv'"),
        ("", "holds no settings"),
        ("dp = true", "dp must be a table"),
        ("attack = 3", "attack is 3, but should be a table"),
        ('epochs = "3"', "epochs is '3', but should be a valid integer"),
        ("epochs = true", "epochs is True"),
        ("epsilon = inf", "epsilon is inf"),
        ("epsilon = nan", "epsilon is nan"),
        ("delta = 1", "delta is 1, but should be less than 1"),
        ('train_only = "fc"', "train_only is 'fc', but should be a list"),
        ("pixel_threshold = 128", "pixel_threshold is 128, but should be less than 1"),
        ("attack.radius = 8", "attack: pixels run from 0 to 1"),
        ("training_attack.radius = 8", "training_attack.radius is 1 or more"),
        ("attack.radius = 8/255", "not valid TOML.*line 1"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, text, cause):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(ValueError, match=rf"r\.toml: .*{cause}") as error:
        Recipe.load(tmp_path / "r.toml")
    assert "\n" not in str(error.value)


def test_a_name_that_is_not_shipped_is_refused_with_those_that_are():
    with pytest.raises(ValueError, match="no recipe 'best' is shipped for digits: use fast, paper"):
        Recipe.load("best", "digits")


def test_another_model_comes_without_the_recipes_pixel_threshold(tmp_path):
    (tmp_path / "r.toml").write_text("pixel_threshold = 0.5")
    for source in ("fast", tmp_path / "r.toml"):
        recipe = Recipe.load(source, "mnist", model="tanh-cnn")
        assert recipe.pixel_threshold == 0.5
        assert recipe.replace(model="resnet18").pixel_threshold is None
        assert Recipe.load(source, "mnist", model="resnet18").pixel_threshold is None
        assert recipe.replace(model="paper-cnn", pixel_threshold=0.4).pixel_threshold == 0.4


def test_the_training_attack_changes_only_what_it_names():
    recipe = Recipe(attack=PGD(radius=0.2, step_size=0.01, steps=30, restarts=3))
    assert recipe.attack.build() == PGD(0.2, 0.01, 30, restarts=3)
    assert recipe.attack_in_training().build() == PGD(0.2, 0.01, 30)
    assert recipe.replace(training_attack={"steps": 5}).attack_in_training().build() == PGD(0.2, 0.1, 5)
    with pytest.raises(ValueError, match="a recipe takes PGD"):
        Recipe(attack=FGSM(0.1))


@given(st.integers(1, 10**8), st.sampled_from(STRATEGIES))
def test_defaults_suit_any_number_of_records(count, strategy):
    plan = make_plan(Recipe.load("fast", "my.npz", strategy=strategy), count)
    assert 0 < plan.sample_rate <= 1 and plan.steps >= plan.recipe.epochs and plan.delta * count < 1
    assert make_plan(plan.recipe, count) == plan


def test_schedules():
    plan = make_plan(Recipe(epochs=5, batch_size=5, learning_rate=4, training_attack={"ramp": 0.2}), 10)
    assert [plan.learning_rate_at(step) for step in range(10)] == [4] * 7 + [3, 2, 1]
    assert [plan.radius_share_at(step) for step in range(3)] == [0.5, 1, 1]
