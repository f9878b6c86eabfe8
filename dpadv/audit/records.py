"""Labelled inputs in any of the usual forms, and a model's float32 logits on them."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from dpadv.audit.cache import NO_CACHE, Cache
from dpadv.data import Split

Attack = Callable[[nn.Module, Tensor, Tensor], Tensor]
BatchWork = Callable[[nn.Module, Tensor, Tensor], np.ndarray]

BATCH_SIZE = 256
# Larger inputs come in smaller batches: about 20 colour images of 224 × 224.
BATCH_VALUES = 3 * 2**20


@dataclass(frozen=True)
class Records:
    """Labels, and a reader of the inputs in given rows, so that the inputs need not fit in memory."""

    labels: np.ndarray
    read: Callable[[Tensor], Tensor]

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, rows: np.ndarray) -> "Records":
        chosen = torch.from_numpy(rows)
        return Records(self.labels[rows], lambda positions: self.read(chosen[positions]))

    def batches(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        size = int(np.clip(BATCH_VALUES // self.read(torch.tensor([0])).numel(), 1, BATCH_SIZE))
        for rows in torch.arange(len(self)).split(size):
            inputs = self.read(rows).to(device)
            if inputs.dtype == torch.uint8:
                inputs = inputs / 255
            yield (
                inputs.float() if inputs.is_floating_point() else inputs,
                torch.from_numpy(self.labels)[rows].to(device),
            )


def as_records(data: Any, name: str) -> Records:
    """From a Split, a pair (inputs, labels) of tensors or arrays, or a map-style Dataset of such pairs."""
    read: Callable[[Tensor], Tensor]
    if isinstance(data, Split):
        labels, read = data.labels.numpy(), data.images
    elif isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], Tensor | np.ndarray):
        inputs = torch.as_tensor(data[0]).detach()
        labels = np.asarray(data[1].tolist() if isinstance(data[1], Tensor) else data[1])
        if len(inputs) != len(labels):
            raise ValueError(f"The {name} have {len(inputs)} inputs but {len(labels)} labels. Give one for each.")
        read = inputs.__getitem__
    elif hasattr(data, "__getitem__") and not isinstance(data, IterableDataset):
        labels = np.array([np.asarray(data[row][1]).tolist() for row in range(len(data))])

        def read(rows: Tensor) -> Tensor:
            return torch.stack([torch.as_tensor(data[row][0]) for row in rows.tolist()])

    else:
        raise ValueError(
            f"The {name} are a {type(data).__name__}, which cannot be read by index. "
            "Pass (inputs, labels) or a map-style Dataset, such as a DataLoader's .dataset."
        )
    if len(labels) == 0:
        raise ValueError(f"There are no {name}, so there is nothing to measure. Pass at least one record.")
    if labels.dtype.kind not in "biuf" or labels.size != len(labels) or (labels % 1).any() or labels.min() < 0:
        raise ValueError(f"The labels of the {name} are not class numbers. Give one whole number, 0 or more, for each.")
    return Records(labels.astype(np.int64).ravel(), read)


@contextmanager
def in_float32(model: nn.Module) -> Iterator[nn.Module]:
    """A frozen float32 copy of the model in eval mode, with autocast and TF32 off.

    Rounding hides gradients from an attack, and ties the scores of records.
    """
    backends = torch.backends
    switches: list[Any] = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]  # type: ignore[attr-defined]
    usual = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.autocast(device_of(model).type, enabled=False):
            yield copy.deepcopy(model).float().eval().requires_grad_(False)
    finally:
        for switch, precision in zip(switches, usual, strict=True):
            switch.fp32_precision = precision


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))


def map_batches(work: BatchWork, model: nn.Module, records: Records, cache: Cache = NO_CACHE) -> np.ndarray:
    """The results of `work` on a float32 copy of the model, for all records. Each batch's is cached."""
    with in_float32(model) as exact:
        batches = enumerate(records.batches(device_of(exact)))
        return np.concatenate(
            [cache.array(f"batch {number}", partial(work, exact, *batch)) for number, batch in batches]
        )


def predict(model: nn.Module, records: Records, attack: Attack | None = None, cache: Cache = NO_CACHE) -> np.ndarray:
    """Logits [N, K] on the records, or on the attack's versions of them."""

    def logits(exact: nn.Module, inputs: Tensor, labels: Tensor) -> np.ndarray:
        return checked_logits(exact, attack(exact, inputs, labels) if attack else inputs, labels).numpy(force=True)

    outputs = map_batches(logits, model, records, cache)
    if outputs.min() >= 0 and np.allclose(outputs.sum(axis=1), 1):  # The model ends in a softmax.
        return np.log(np.maximum(outputs, np.finfo(outputs.dtype).tiny))
    return outputs


@torch.no_grad()
def checked_logits(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    logits = model(inputs)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise ValueError(f"The model returned {found}. Wrap it so that it returns logits [N, classes], classes >= 2.")
    if labels.max() >= logits.shape[1]:
        raise ValueError(
            f"A record has the label {int(labels.max())}, but the model has {logits.shape[1]} outputs. "
            "Number the classes from 0, as in training."
        )
    if not logits.isfinite().all():
        raise ValueError(
            "The model's logits hold NaN or infinity, so no figure would mean anything. "
            "If the training diverged, train again with a lower learning rate."
        )
    return logits
