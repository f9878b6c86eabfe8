"""Where the drop-in's DP step spends its time, beside the non-private step: `python -m bench.stages [MODEL:BATCH]`."""

import argparse
import time
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch

from bench import sides
from bench.measure import DEVICE, alternate, best_split, prepared, seconds
from bench.workloads import WORKLOADS
from dpadv.dropin import forward, run
from dpadv.gradients import ExampleGradients, tape
from dpadv.privacy import mechanism

ROWS = """paper-cnn:512 tanh-cnn:64 tanh-cnn:512 deep-tanh-cnn:64 wrn-16-4:64 resnet-18:64 mlp:64 vit:64 lstm:64
narrow-mlp:100"""
STAGES = {
    "forward": (forward.PrivateForward, "_compute"),
    "backward": (torch.autograd, "backward"),
    "products": (tape, "settled"),  # runs inside the backward pass
    "join, pull back": (run, "gradients_of"),
    "norms": (ExampleGradients, "sq_norms"),
    "sum": (ExampleGradients, "add_weighted"),
    "noise, update": (mechanism, "noisy_update"),
}


def stage_seconds(step: sides.Step) -> Counter:
    spent = Counter()

    def timed(name, function):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            torch.get_device_module(DEVICE).synchronize()
            spent[name] += time.perf_counter() - start
            return result

        return call

    with ExitStack() as patches:
        for name, (owner, attribute) in STAGES.items():
            patches.enter_context(mock.patch.object(owner, attribute, timed(name, getattr(owner, attribute))))
        total = seconds(step)
    spent["backward"] -= spent["products"]
    spent["loader, keys, loss"] = total - spent.total()
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.stages", description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS.split())
    columns = [*STAGES, "loader, keys, loss"]
    print(f"| model:batch | non-private | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 2)}")
    for row in parser.parse_args().rows:
        name, batch = row.split(":")
        plain, ours = (
            prepared(best_split("", make, WORKLOADS[name], int(batch)), WORKLOADS[name], int(batch))
            for make in (sides.non_private, sides.drop_in)
        )
        floor = np.median(alternate([plain, ours], budget=1)[0])
        runs = [stage_seconds(ours) for _ in range(5 if floor > 0.1 else 15)]
        times = [floor, *(np.median([each[column] for each in runs]) for column in columns)]
        print(f"| {row} | {' | '.join(f'{1e3 * each:.{int(each < 0.01)}f}' for each in times)} |", flush=True)


if __name__ == "__main__":
    main()
