"""Where a run starts from: its folder's checkpoint, or weights whose history leaves room for it."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from dpadv.privacy.provenance import spent_on
from dpadv.privacy.spending import Spending
from dpadv.training.checkpoint import Checkpoint, Identity, load_checkpoint
from dpadv.training.files import RunFolder
from dpadv.training.plan import Plan
from dpadv.training.recipe import Recipe
from dpadv.training.weight_files import WeightFile, check_started_from, earlier_training


def earlier_spending(model: nn.Module, file: WeightFile | None, plan: Plan) -> Spending:
    """What the run's ε must count besides its own steps. Weights that would void its promise are refused."""
    recipe, earlier = plan.recipe, spent_on(model)
    if file is not None:
        earlier = earlier.plus(file.spent)
    if recipe.pretrained_on_others:
        return earlier.set_aside()
    if recipe.private and earlier.runs:
        earlier.check_leaves_room(recipe.epsilon, plan.delta)
    if recipe.label_epsilon is not None:
        earlier.check_labels_unseen()
    return earlier


def resumed(folder: RunFolder, now: Identity, file: WeightFile | None) -> Checkpoint:
    """The folder's checkpoint, if it is of the run `now`. Its history stands, whatever the model holds at present."""
    checkpoint = load_checkpoint(folder.checkpoint)
    saved = checkpoint.identity
    # Settings that the run predates have their defaults.
    recipe = Recipe.of_record(saved.recipe).model_dump(mode="json")
    if file is not None and recipe["weights"]:
        check_started_from(checkpoint, Path(now.recipe["weights"]))
        recipe["weights"] = now.recipe["weights"]  # the file may have moved
    if checkpoint.recipe_origin is None:  # 0.3.0 began the run, and had no way to say this
        recipe["pretrained_on_others"] |= now.recipe["pretrained_on_others"]
    replace(saved, recipe=recipe).check_resumed_as(now, folder.root)
    if recipe["weights"] and not folder.figures.exists():
        saved = replace(saved, recipe=saved.recipe | {"weights": recipe["weights"]})
    earlier = earlier_training(checkpoint, recipe)
    if recipe["pretrained_on_others"]:
        earlier, saved = earlier.set_aside(), replace(saved, recipe=saved.recipe | {"pretrained_on_others": True})
    return replace(checkpoint, identity=saved, earlier=earlier.to_json(), weights_sha256=file.sha256 if file else None)
