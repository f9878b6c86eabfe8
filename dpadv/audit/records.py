"""Labelled inputs in any of the usual forms, and a model's float32 logits on them."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from dpadv.attacks.evaluation import SAMPLE_ROWS, Attack, device_of, run_attack, suited, targets_for
from dpadv.attacks.functions import Function, Model, as_module
from dpadv.attacks.losses import as_classes
from dpadv.attacks.outputs import Reader, widened
from dpadv.attacks.targets import Reading, Task, as_tensor
from dpadv.attacks.victim import in_eval_mode, input_dtype
from dpadv.audit.cache import NO_CACHE, Cache
from dpadv.data import Split
from dpadv.scope import plain_calls

BatchWork = Callable[[nn.Module, Tensor, Tensor], np.ndarray]

BATCH_SIZE = 256
# Larger inputs come in smaller batches: about 20 colour images of 224 × 224.
BATCH_VALUES = 3 * 2**20


@dataclass(frozen=True)
class Records:
    """Labels as they were given, and a reader of the inputs in some rows, which need not all fit in memory."""

    labels: np.ndarray
    read: Callable[[Tensor], Tensor]

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, rows: np.ndarray) -> "Records":
        chosen = torch.from_numpy(rows)
        return replace(self, labels=self.labels[rows], read=lambda positions: self.read(chosen[positions]))

    def batches(self, model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs and labels, ready for a model that `in_float32` gave."""
        size = int(np.clip(BATCH_VALUES // self.read(torch.tensor([0])).numel(), 1, BATCH_SIZE))
        for rows in torch.arange(len(self)).split(size):
            inputs = self.read(rows)
            inputs = inputs.to(device_of(model, inputs.device))
            if inputs.dtype == torch.uint8:
                inputs = inputs / 255
            if inputs.is_floating_point():
                inputs = inputs.to(input_dtype(model, inputs.dtype) if isinstance(model, Function) else torch.float32)
            yield inputs, torch.from_numpy(self.labels)[rows].to(inputs.device)


def as_records(data: Any, name: str) -> Records:
    """From a Split, a pair (inputs, labels) of tensors or arrays, or a map-style Dataset of such pairs."""
    read: Callable[[Tensor], Tensor]
    if isinstance(data, Split):
        labels, read = data.labels.numpy(), data.images
    elif isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], Tensor | np.ndarray):
        inputs, labels = as_tensor(data[0], "inputs").detach(), _as_array(data[1], name)
        if len(inputs) != len(labels):
            raise ValueError(f"The {name} have {len(inputs)} inputs but {len(labels)} labels. Give one for each.")
        read = inputs.__getitem__
    elif hasattr(data, "__getitem__") and not isinstance(data, IterableDataset):
        labels = _as_array([_as_array(data[row][1], name) for row in range(len(data))], name)

        def read(rows: Tensor) -> Tensor:
            return torch.stack([torch.as_tensor(data[row][0]) for row in rows.tolist()])

    else:
        raise ValueError(
            f"The {name} are a {type(data).__name__}, which cannot be read by index. "
            "Pass (inputs, labels) or a map-style Dataset, such as a DataLoader's .dataset."
        )
    if len(labels) == 0:
        raise ValueError(f"There are no {name}, so there is nothing to measure. Pass at least one record.")
    return Records(labels, read)


def _as_array(labels: Any, name: str) -> np.ndarray:
    tensor = as_tensor(labels, f"labels of the {name}")
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


@contextmanager
def in_float32(model: Model) -> Iterator[nn.Module]:
    """A frozen float32 copy of the model in eval mode, with autocast and TF32 off. A function keeps its own dtypes.

    Rounding hides gradients from an attack, and ties the scores of records.
    """
    backends = torch.backends
    switches: list[Any] = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]  # type: ignore[attr-defined]
    usual = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            exact = as_module(model)
            if not isinstance(exact, Function):
                with torch.no_grad():  # or TorchScript's copies of its weights are not leaves
                    exact = copy.deepcopy(exact).float()
                for param in exact.parameters():
                    param.requires_grad_(False)
            with in_eval_mode(exact), plain_calls():
                yield exact
    finally:
        for switch, precision in zip(switches, usual, strict=True):
            switch.fp32_precision = precision


def map_batches(work: BatchWork, model: Model, records: Records, cache: Cache = NO_CACHE) -> np.ndarray:
    """The results of `work` on a float32 copy of the model, for all records. Each batch's is cached."""
    with in_float32(model) as exact:
        batches = enumerate(records.batches(exact))
        return np.concatenate(
            [cache.array(f"batch {number}", partial(work, exact, *batch)) for number, batch in batches]
        )


def reading_of(model: Model, *sides: Records, asked: Task | None = None) -> Reading:
    """What the model's outputs and the records' labels mean. All the `sides` pose one task."""
    with in_float32(model) as exact, torch.no_grad():
        sample, _ = next(sides[0].subset(np.arange(min(len(sides[0]), SAMPLE_ROWS))).batches(exact))
        readings = {Reading.of(Reader(exact), sample, torch.from_numpy(side.labels), asked) for side in sides}
    # One side of a multi-label set may by chance hold one label a row, and one side of a regression only 0 and 1.
    return max(readings, key=lambda reading: ("classes", "binary", "regression").index(reading.task))


def predict(
    model: Model,
    records: Records,
    attack: Attack | None = None,
    cache: Cache = NO_CACHE,
    reading: Reading | None = None,
) -> np.ndarray:
    """Logits [N, K, ...] on the records, or on the attack's versions of them. One logit comes as two: no and yes."""
    known = reading or reading_of(model, records)

    def logits(exact: nn.Module, inputs: Tensor, labels: Tensor) -> np.ndarray:
        if attack is not None:
            inputs = run_attack(suited(attack, known), exact, inputs, targets_for(attack, known, exact, inputs, labels))
        return checked_logits(exact, inputs, known).numpy(force=True)

    return map_batches(logits, model, records, cache)


@torch.no_grad()
def checked_logits(model: nn.Module, inputs: Tensor, reading: Reading) -> Tensor:
    logits = class_logits(model, reading, inputs)
    if not logits.isfinite().all():
        raise ValueError(
            "The model's logits hold NaN or infinity, so no figure would mean anything. "
            "If the training diverged, train again with a lower learning rate."
        )
    return logits


def class_logits(model: nn.Module, reading: Reading, inputs: Tensor) -> Tensor:
    """The model's logits in float32 or better: [N, classes] wherever each record has one class."""
    logits = widened(reading.logits(Reader(model)(inputs)))
    if max(reading.shape, default=1) == reading.shape.numel():
        logits = logits.reshape(len(logits), -1)
    return as_classes(logits) if reading.has_one_logit else logits
