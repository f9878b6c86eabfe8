"""A setting that is written takes effect or is refused, and those chosen to suit it follow."""

import itertools

import pytest

from dpadv.cli import main
from dpadv.training import STRATEGIES, Recipe
from dpadv.training.plan import make_plan
from dpadv.training.recipe_files import shipped_recipe
from tests.training.helpers import as_written_by_0_3_0, fit, noise_multiplier, tiny_data
from tests.training.test_recipe import SHIPPED


@pytest.fixture
def load(tmp_path):
    def load(text, **overrides):
        (tmp_path / "r.toml").write_text(text)
        return Recipe.load(tmp_path / "r.toml", **overrides)

    return load


@pytest.mark.parametrize(("data", "name"), SHIPPED)
def test_lines_typed_at_the_end_of_a_printed_recipe_take_effect(load, data, name):
    text = shipped_recipe(name, data) + "delta = 1e-7\nepochs = 3\nattack.restarts = 2\n"
    for recipe in (load(text), *(load(text, strategy=strategy) for strategy in STRATEGIES)):
        assert (recipe.delta, recipe.epochs, recipe.attack.restarts) == (1e-7, 3, 2)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("data", "name"), SHIPPED)
def test_a_printed_recipe_can_name_its_strategy(load, data, name, strategy):
    expected, line = Recipe.load(name, data, strategy=strategy), f'strategy = "{strategy}"\n'
    assert load(line + shipped_recipe(name, data)) == load(shipped_recipe(name, data) + line) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[adv]\nepochs = 2\ndelta = 1e-7", r"in \[adv\], .*delta would have no effect: move it above the first table"),
        ("[none]\nmax_grad_norm = 1.0", "max_grad_norm would have no effect"),
        ("[dp]\ntraining_attack.steps = 3", "training_attack would have no effect"),
        ('strategy = "none"\nepsilon = 1.0', "epsilon would have no effect"),
        ('strategy = "dp"\n[training_attack]\nramp = 0.5', "training_attack would have no effect"),
        ("[training_attack]\nsteps = 2\ndelta = 1e-7", "unknown key 'training_attack.delta'"),
        ("[attack]\nradius = 0.3\nstep_size = 0.02", "10 steps of 0.02 cannot reach the radius of 0.3"),
        ("attack.radius = 0.3\n[training_attack]\nsteps = 2\nstep_size = 0.075", "training_attack: 2 steps"),
        ("[attack]\nreach = 2\nstep_size = 0.02", "both reach and step_size"),
        ('[attack]\nreach = "2"', "should be a number of radii"),
        ('optimizer = "adam"\nlearning_rate = 2.0', "is a rate for SGD"),
    ],
)
def test_a_file_whose_settings_would_not_work_is_refused(load, text, cause):
    with pytest.raises(ValueError, match=cause):
        load(text)


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "none", "epsilon": 3.0},
        {"strategy": "adv", "delta": 1e-7},
        {"strategy": "adv", "clipping": "automatic"},
        {"strategy": "dp", "training_attack": {"steps": 1}},
    ],
)
def test_unused_arguments_are_refused(settings):
    for make in (Recipe, Recipe().replace, Recipe.load):
        with pytest.raises(ValueError, match="would have no effect"):
            make(**settings)


def test_settings_that_the_model_cannot_use_are_refused():
    with pytest.raises(ValueError, match="has no BatchNorm"):
        fit(Recipe(batch_norm="group"))
    with pytest.raises(ValueError, match="width applies to the built-in models only"):
        fit(Recipe(width=2), model=fit(Recipe(strategy="none", epochs=1)).model)


def test_step_sizes_follow_the_radius_and_the_number_of_steps(load):
    fast, printed = Recipe.load("fast", "digits"), shipped_recipe("fast", "digits")
    wider = fast.replace(attack={"radius": 0.3})
    assert (wider.attack.step_size, wider.attack_in_training().step_size) == (0.06, 0.225)
    assert wider == Recipe.load("fast", "digits", attack={"radius": 0.3})
    assert wider == load(printed.replace("radius = 0.1", "radius = 0.3")) == load(printed + "attack.radius = 0.3")
    assert fast.replace(attack={"steps": 2}).attack.step_size == 0.1
    assert fast.replace(attack={"norm": "l2", "radius": 2.0}).attack.step_size == 0.4
    assert fast.replace(attack={"radius": 0.3, "step_size": 0.1}).attack.step_size == 0.1
    assert fast.replace(training_attack={"steps": 1}).attack_in_training().step_size == 0.15
    assert fast.replace(training_attack={"radius": 0.2}).attack_in_training().step_size == 0.15


def test_a_shipped_training_radius_follows_the_evaluations_and_a_chosen_one_stays():
    fast, wider = Recipe.load("fast", "fashion-mnist"), {"attack": {"radius": 0.3}}
    attack = fast.replace(**wider).attack_in_training()
    assert (attack.radius, attack.step_size) == (0.27, 0.54)
    assert fast.replace(training_attack={"radius": 0.1}).replace(**wider).attack_in_training().radius == 0.1


def test_a_saved_step_size_that_cannot_reach_the_radius_is_not_used():
    saved = Recipe().model_dump()
    saved["attack"] |= {"radius": 0.4, "step_size": 0.02}
    assert Recipe(**saved).attack.build().step_size == 0.1


@pytest.mark.parametrize(("data", "name"), SHIPPED)
def test_replacing_the_strategy_gives_what_loading_it_does(data, name):
    loaded = {strategy: Recipe.load(name, data, strategy=strategy, epochs=7) for strategy in STRATEGIES}
    for old, new in itertools.permutations(STRATEGIES, 2):
        assert loaded[old].replace(strategy=new) == loaded[new]
        planned = make_plan(loaded[old], 50_000).recipe.replace(strategy=new)
        assert make_plan(planned, 50_000) == make_plan(loaded[new], 50_000)


def test_a_rate_for_clipped_gradients_is_not_used_without_them(load):
    assert Recipe(learning_rate=2.0).replace(strategy="none").learning_rate is None
    assert Recipe(strategy="none", learning_rate=0.02).replace(strategy="dp").learning_rate is None
    assert Recipe(learning_rate=0.03).replace(strategy="none").learning_rate == 0.03
    assert Recipe.load("fast", "digits", learning_rate=3.0).replace(strategy="none").learning_rate == 0.05
    with pytest.raises(ValueError, match=r"give \[none\] a rate of its own"):
        load("learning_rate = 2.0", strategy="none")


def test_the_rate_follows_the_optimizer_and_the_clipping_bound():
    def rate(recipe, **changes):
        return make_plan(recipe.replace(**changes), 10_000).learning_rate

    for recipe in (Recipe.load("fast", "digits"), make_plan(Recipe(), 10_000).recipe):
        assert (rate(recipe), rate(recipe, optimizer="adam"), rate(recipe, max_grad_norm=1.0)) == (2, 0.001, 0.2)
    assert rate(Recipe(optimizer="adam", learning_rate=3e-4), optimizer="sgd") == 2
    assert rate(Recipe(learning_rate=0.3), max_grad_norm=1.0) == 0.3


@pytest.mark.parametrize("form", ["whole", "released", "0.3.0"])
def test_a_runs_recipe_changes_strategy_as_the_one_that_it_came_from(tmp_path, form):
    with noise_multiplier(1.0):
        fit(Recipe.load("fast", "digits", epochs=1), "digits", out=tmp_path / "digits")
        fit(Recipe.load("fast", epochs=1), tiny_data(100), out=tmp_path / "own")
    for data, count in (("digits", 1437), ("own", 100)):
        if form == "0.3.0":
            as_written_by_0_3_0(tmp_path / data)
        elif form == "released":
            (tmp_path / data / "confidential/checkpoint.safetensors").unlink()
        for strategy, records in itertools.product(STRATEGIES, (count, 10**6)):
            recipes = Recipe.load(tmp_path / data, strategy=strategy), Recipe.load("fast", data, epochs=1)
            assert make_plan(recipes[0], records) == make_plan(recipes[1].replace(strategy=strategy), records)


def test_a_run_keeps_the_strategy_tables_of_its_own_file(load, tmp_path):
    with noise_multiplier(1.0):
        fit(load("epochs = 1\n[none]\nlearning_rate = 0.07"), out=tmp_path / "run")
    assert Recipe.load(tmp_path / "run", strategy="none").learning_rate == 0.07


def test_the_statement_about_starting_weights_does_not_pass_to_other_weights():
    recipe = Recipe(weights="public.safetensors", pretrained_on_others=True)
    assert recipe.replace(epochs=3).pretrained_on_others
    assert not recipe.replace(weights="mine.safetensors").pretrained_on_others
    assert recipe.replace(weights="theirs.safetensors", pretrained_on_others=True).pretrained_on_others
    assert Recipe(pretrained_on_others=True).replace(weights="theirs.safetensors").pretrained_on_others


def test_pydantics_copy_follows_the_same_rules():
    recipe = Recipe.load("fast", "digits")
    assert recipe.model_copy(update={"strategy": "none"}).learning_rate == 0.05 and recipe.model_copy() == recipe


def test_a_bare_word_names_a_folder_unless_a_recipe_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(Recipe(strategy="none", epochs=1), out="mine")
    (tmp_path / "fast").mkdir()
    assert (Recipe.load("mine").epochs, Recipe.load("fast").epochs) == (1, 20)


@pytest.mark.parametrize(
    ("edit", "strategy", "note"),
    [
        (lambda text: text, "none", ""),
        (lambda text: text + "flip = true", "dp", ""),
        (lambda text: text.partition("[all]")[0] + "flip = true", "dp", "flip is in the recipe's [adv] table, so"),
        (lambda text: text.replace("epochs = 20", "epochs = 3"), "none", "the recipe's [none] table sets epochs again"),
        (lambda text: text + "delta = 1e-7", "adv", "the recipe's delta has no effect on a run of strategy adv"),
        (lambda text: text.replace("steps = 2", "steps = 13"), "dp", "the recipe's training_attack.steps has no"),
    ],
)
def test_the_command_names_the_settings_that_another_strategy_would_use(tmp_path, capsys, edit, strategy, note):
    (path := tmp_path / "r.toml").write_text(edit(shipped_recipe("fast", "digits")))
    with pytest.raises(SystemExit):  # the folder is a file, which stops it before training
        main(["train", "--recipe", str(path), "--strategy", strategy, "--out", str(path)])
    notes = [line for line in capsys.readouterr().err.splitlines() if line.startswith("note: ")]
    assert len(notes) == bool(note) and all(line.startswith(f"note: {note}") for line in notes)
