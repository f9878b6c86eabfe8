"""How time and memory grow with the data: `python -m bench.scaling`.

One DP-Adv epoch of a linear model, so that the data path is what is measured, on random images of
CIFAR-10's shape at its size and at ten times that. Each size runs in a fresh process, from the
`.npz` file to the finished run folder. The larger file takes 1.8 GB of temporary disk space.
"""

import math
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from torch import nn

from bench.memory import peak_megabytes
from dpadv import Recipe, Trainer
from dpadv.data import Data, load_data

TRAIN, TEST, SHAPE = 50_000, 10_000, (32, 32, 3)
RECIPE = Recipe(epochs=1, batch_size=2048, delta=1e-6, attack={"steps": 1})


def write_data(path: Path, scale: int) -> None:
    random, arrays = np.random.default_rng(0), {}
    for split, count in (("train", TRAIN * scale), ("test", TEST * scale)):
        arrays[f"x_{split}"] = random.integers(0, 256, (count, *SHAPE), np.uint8)
        arrays[f"y_{split}"] = np.arange(count) % 10
    np.savez(path, **arrays)


def train(data: Data, out: Path | None) -> None:
    model = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(SHAPE), 10))
    Trainer(RECIPE, data, model=model, out=out, device="cpu").fit()


def measure(path: Path) -> tuple[float, float, float]:
    """CPU seconds to load and to train, and the peak memory above what a warmed-up process holds."""
    images, labels = np.zeros((2048, *SHAPE), np.uint8), np.arange(2048) % 10
    train(Data.from_tensors(images, labels, images[:10], labels[:10]), None)  # pays for the imports
    idle, started = peak_megabytes(), time.process_time()
    data = load_data(path)
    loaded = time.process_time()
    train(data, path.with_name("run"))
    return loaded - started, time.process_time() - loaded, peak_megabytes() - idle


def main() -> None:
    print("| Training records | Data, MB | Load, CPU s | Epoch and evaluation, CPU s | Added peak memory, MB |")
    print("|---|---|---|---|---|")
    for scale in (1, 10):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
        ):
            path = Path(folder) / "data.npz"
            fresh.submit(write_data, path, scale).result()
            load, fit, memory = fresh.submit(measure, path).result()
            print(f"| {TRAIN * scale:,} | {path.stat().st_size / 1e6:,.0f} | {load:.1f} | {fit:.1f} | {memory:,.0f} |")


if __name__ == "__main__":
    main()
