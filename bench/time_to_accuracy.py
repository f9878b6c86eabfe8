"""CIFAR-10's `large-batch` recipe, cut to the epochs that fit the time: `python -m bench.time_to_accuracy`.

It spends the recipe's whole ε, and prints each epoch's accuracy on 4,096 test images beside the time it was reached.
"""

import argparse
import json
import time
from pathlib import Path

import torch

from bench import large_batch
from dpadv import Recipe, Trainer
from dpadv.data import load_data
from dpadv.training import open_run

_TRAINING_SHARE = 0.7  # of the time left after the trial steps; the rest is for start-up, probes and the evaluation


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.time_to_accuracy", description=__doc__)
    parser.add_argument("--seconds", type=float, default=540, help="for everything (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("bench-results/accuracy"), help="default: %(default)s")
    options = parser.parse_args()
    deadline = time.time() + options.seconds
    data = load_data("cifar10")
    recipe = Recipe.load("large-batch", data, strategy="dp-adv")
    step_seconds, _ = large_batch.measure(recipe.batch_size, recipe.multiplicity, adversarial=True)
    epoch_seconds = step_seconds * len(data.train) / recipe.batch_size
    epochs = min(recipe.epochs, int(_TRAINING_SHARE * (deadline - time.time()) / epoch_seconds))
    if not epochs:
        parser.exit(1, f"One epoch would take {epoch_seconds:,.0f} s here: raise --seconds.\n")

    began = time.time()
    figures = Trainer(recipe.replace(epochs=epochs), data, out=options.out / "run", progress=True).fit().figures
    result = {key: figures[key] for key in ("epsilon", "delta", "test_accuracy", "robust_accuracy")}
    result |= {"seconds": time.time() - began, "step_seconds": step_seconds, "torch": torch.__version__}
    run = open_run(options.out / "run")
    result["epochs"] = [
        {
            "seconds": run.folder.probe(probe.epoch).stat().st_mtime - began,
            "test_accuracy": (probe.test_logits.argmax(1) == probe.test_labels).double().mean().item(),
        }
        for probe in run.probes()
    ]
    (options.out / "accuracy.json").write_text(json.dumps(result) + "\n")
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
