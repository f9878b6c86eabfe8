"""The two files that a run releases. They hold public values, and functions of the weights and the test set."""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from safetensors.torch import save
from torch import Tensor

from dpadv.data import NAMED_SETS, Data
from dpadv.privacy.accounting import history_epsilon
from dpadv.privacy.spending import Spending
from dpadv.training.checkpoint import Checkpoint
from dpadv.training.files import FORMAT_VERSION
from dpadv.training.plan import Plan
from dpadv.training.records import CLAIMS, LABEL, public_recipe
from dpadv.training.statement import privacy_statement


def run_figures(
    plan: Plan,
    data: Data,
    start: Checkpoint,
    epsilon: float | None,
    test_accuracy: float | None,
    robust_accuracy: float | None,
) -> dict[str, Any]:
    """run.json, less the digest of the weights. `epsilon` is that of this run's own steps."""
    private = plan.recipe.private
    figures = {
        "format_version": FORMAT_VERSION,
        "strategy": plan.recipe.strategy,
        "epsilon": epsilon,
        "delta": plan.delta if private else None,
        "noise_multiplier": start.noise_multiplier,
        "sample_rate": plan.sample_rate if private else None,
        "steps": plan.steps,
        "test_accuracy": test_accuracy,
        "robust_accuracy": robust_accuracy,
        "seeded": start.identity.seed_check is not None,
        "data": data.source if data.source in NAMED_SETS else None,
        "num_records": plan.num_records,
        "shape": list(data.shape),
        "classes": list(data.classes),
        "recipe": public_recipe(start.identity.recipe),
        "starting_weights_sha256": start.weights_sha256,
    }
    assert start.earlier is not None
    return with_earlier(figures, Spending.from_json(start.earlier))


def with_earlier(figures: Mapping[str, Any], earlier: Spending) -> dict[str, Any]:
    """The figures of a run's own steps, made into those of the total with what its starting weights had cost."""
    total = dict(figures, own_epsilon=figures["epsilon"], earlier_steps=[list(entry) for entry in earlier.history])
    total["pretrained_on_others"] = bool(earlier.on_others or figures["recipe"].get("pretrained_on_others"))
    if earlier.runs and figures["epsilon"] is not None:
        history = [*earlier.history, (figures["noise_multiplier"], figures["sample_rate"], figures["steps"])]
        total["epsilon"] = history_epsilon(history, figures["delta"]) if earlier.private else None
    return total | {"privacy_statement": privacy_statement(total)}


def labelled_weights(
    weights: dict[str, Tensor], figures: Mapping[str, Any], earlier: Spending, trained: Collection[str]
) -> tuple[bytes, str]:
    """model.safetensors and its digest. Wherever it is copied to, it says what was spent on it."""
    claims = {key: figures[key] for key in CLAIMS}
    label = json.dumps({"claims": claims, "earlier": earlier.to_json(), "trained": sorted(trained)})
    content = save(weights, {LABEL: label})  # one key, because several are written in no fixed order
    return content, hashlib.sha256(content).hexdigest()
