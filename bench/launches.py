"""What a steady step asks of a GPU, counted on the null device: `python -m tests.null_gpu -m bench.launches`.

The device runs nothing, so the time is the host's alone, without the driver's share, and no value is checked.
"""

import functools
import gc
import itertools
import logging
import statistics
import sys
import time
from dataclasses import replace

import torch

from bench import report, sides
from bench.measure import prepared
from bench.sides import Side
from bench.workloads import WORKLOADS
from tests import null_gpu

ROWS = [("paper-cnn", 512), ("resnet-18", 256), ("vit", 256), ("wrn-16-4", 1024)]
SIDES = [
    Side("non-private", sides.non_private),
    *(
        Side(f"Opacus, {mode}", functools.partial(sides.with_opacus, mode=mode, tuned=True), for_opacus=True)
        for mode in ("hooks", "ghost")
    ),
    Side("trainer, no replay", functools.partial(sides.trainer, replay=False)),
    Side("trainer", sides.trainer),
]


def measure(side: Side, model: str, batch: int, adversarial: bool) -> tuple[null_gpu.Counts, str]:
    """The last step's counts, and the table's cell: launches / syncs / host ms / peak MB."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    idle = torch.cuda.memory_allocated()
    step, times = prepared(side, replace(WORKLOADS[model], bf16=True), batch, adversarial), []
    for _ in range(12):
        with null_gpu.counts() as seen:
            began = time.perf_counter()
            step()
            times.append(time.perf_counter() - began)
    launches, milliseconds = seen.launches + seen.graph_launches, 1e3 * statistics.median(times[4:])
    megabytes = (torch.cuda.max_memory_allocated() - idle) / 1e6
    return seen, f"{launches:,} / {seen.syncs:,} / {milliseconds:.1f} / {megabytes:,.0f}"


def main() -> None:
    if not null_gpu.LOADED:
        sys.exit("The null device is not loaded: run `python -m tests.null_gpu -m bench.launches`.")
    logging.disable(logging.WARNING)
    measure(SIDES[-1], *ROWS[0], adversarial=False)  # so that no row is charged for the libraries' workspaces
    rows = []
    for (model, batch), adversarial in itertools.product(ROWS, (False, True)):
        row = {"model, step, batch": f"{model}, {'dp-adv' if adversarial else 'dp'}, {batch}"}
        for side in SIDES:
            if (model, side.name) == ("vit", "Opacus, ghost"):  # its embedding rule needs real values
                row[side.name] = ""
            else:
                seen, row[side.name] = measure(side, model, batch, adversarial)
        rows.append(row | {"kernels in its graphs": f"{seen.graph_kernels:,}"})
        print(*report.markdown(rows)[0 if len(rows) == 1 else -1 :], sep="\n", flush=True)


if __name__ == "__main__":
    main()
