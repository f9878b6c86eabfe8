"""What the loop check costs a step of the drop-in: `python -m bench.loop_check`."""

import itertools
import warnings
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import dpadv
from bench.measure import DEVICE, alternate, seconds
from bench.sides import Step
from bench.workloads import WORKLOADS
from dpadv.scope import without_loop_modes

_STEPS_AN_EPOCH = 20


class MeanOverTime(nn.Module):
    def __init__(self, masked: bool) -> None:
        super().__init__()
        self.table, self.head, self.masked = nn.Embedding(5000, 32), nn.Linear(32, 2), masked

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        counted = (ids >= self.masked)[..., None]
        return self.head((self.table(ids) * counted).sum(1) / counted.sum(1))


def padded(rows: list) -> tuple[torch.Tensor, torch.Tensor]:
    return pad_sequence([ids for ids, _ in rows], batch_first=True), torch.tensor([label for _, label in rows])


def stepper(model: nn.Module, loader: DataLoader, check_loop: bool) -> Step:
    """Seeded, so that both sides get batches of the same sizes."""
    model, optimizer, loader = dpadv.PrivacyEngine().make_private(
        module=model.to(DEVICE),
        optimizer=torch.optim.SGD(model.parameters(), lr=1e-3),
        data_loader=dpadv.DPDataLoader.from_data_loader(loader, generator=torch.Generator().manual_seed(0)),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        check_loop=check_loop,
    )
    if not check_loop:  # which alone would still note the loss's ops, for a criterion's sake
        optimizer.run.base_taint = lambda: None
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step() -> None:
        with nullcontext() if check_loop else without_loop_modes():  # the other side's loop is still open
            x, y = next(batches)
            F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def rows():
    for name, batch in (("paper-cnn", 512), ("tanh-cnn", 64), ("narrow-mlp", 100)):
        workload = WORKLOADS[name]
        loader = DataLoader(TensorDataset(*workload.batch(_STEPS_AN_EPOCH * batch, "cpu")), batch)
        yield f"{name}, {batch}", lambda workload=workload: workload.model("cpu"), loader
    texts = [(torch.randint(1, 5000, (20 + row % 200,)), row % 2) for row in range(_STEPS_AN_EPOCH * 64)]
    loader = DataLoader(texts, 64, collate_fn=padded)
    yield "texts of 20 to 219 tokens, 64, padding masked", lambda: MeanOverTime(masked=True), loader
    yield "the same, padding averaged in", lambda: MeanOverTime(masked=False), loader


def main() -> None:
    warnings.simplefilter("ignore")
    print("| model, batch | unchecked | checked | added | added to the first step |\n|---|---|---|---|---|")
    for name, make_model, loader in rows():
        stepper(make_model(), loader, check_loop=True)()  # so that neither first step pays for imports
        steps = [stepper(make_model(), loader, check_loop) for check_loop in (False, True)]
        first = np.diff([seconds(step) for step in steps])[0]
        times = 1e3 * np.array(np.hstack([alternate(steps, budget=4) for _ in range(4)]))
        unchecked, added = np.median(times[0]), np.median(times[1] - times[0])
        cells = f"{unchecked:.1f}", f"{unchecked + added:.1f}", f"{added / unchecked:.1%}", f"{1e3 * first:.0f}"
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
