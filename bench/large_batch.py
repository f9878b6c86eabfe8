"""Speed and memory of WRN-16-4's large-batch recipe as the logical batch grows: `python -m bench.large_batch`.

Each row is a fresh process that takes whole steps on random images of CIFAR-10's shape.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from bench import sides
from bench.measure import DEVICE, ON_GPU, seconds
from bench.memory import peak_megabytes
from bench.workloads import CIFAR, WORKLOADS

# (logical batch, views of each record, adversarial)
GPU_ROWS = [(4096, 1, False), (16384, 1, False), (4096, 16, False), (16384, 16, False), (4096, 16, True)]
CPU_ROWS = [(256, 1, False), (4096, 1, False), (32, 16, False), (32, 16, True)]


def measure(batch: int, views: int, adversarial: bool) -> tuple[float, float]:
    """Seconds for a step, and the peak memory above that of the model and the data."""
    x, y = torch.randint(256, (batch, *CIFAR), dtype=torch.uint8), torch.randint(10, (batch,))
    setting = sides.Setting(WORKLOADS["wrn-16-4"].model(DEVICE), x.to(DEVICE), y.to(DEVICE), adversarial, bf16=ON_GPU)
    attack = {"training_attack": {"steps": 2}} if adversarial else {}
    step = sides.trainer(setting, multiplicity=views, crop_padding=4, flip=True, **attack)
    idle = peak_megabytes(DEVICE)
    return min(seconds(step) for _ in range(5 if ON_GPU else 1)), peak_megabytes(DEVICE) - idle


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.large_batch", description=__doc__).parse_args()
    print("| Step | Logical batch | Views | Images/s | Added peak memory, MB |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for batch, views, adversarial in GPU_ROWS if ON_GPU else CPU_ROWS:
            time, memory = fresh.submit(measure, batch, views, adversarial).result()
            step = "dp-adv, 2 attack steps" if adversarial else "dp"
            print(f"| {step} | {batch:,} | {views} | {batch * views / time:,.0f} | {memory:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
