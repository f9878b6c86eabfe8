"""The data for a run: as it is read today or, where that would be other data for a run of 0.3, as it was read then."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dpadv.data import Data, load_data, locate
from dpadv.data.checks import SharedRecordsError
from dpadv.data.datasets import dataset_behind
from dpadv.data.legacy import read_as_0_3
from dpadv.privacy.randomness import secret_rng
from dpadv.training.checkpoint import load_checkpoint
from dpadv.training.evaluation import PUBLIC_KEY
from dpadv.training.files import RunFolder
from dpadv.training.records import read_json

Source = Data | str | Path | tuple[Any, Any]

_READ_DIFFERENTLY = (
    "it was read with another scale, transparency, size or order of classes than the data shows, so the model "
    "learnt from other pictures or labels than `load_data` now gives"
)


def data_for(
    source: Source, run: RunFolder | None, image_size: int | None = None, pixel_max: float | None = None
) -> Data:
    """Read `source`, for the `run` that is being opened again if there is one."""
    if run is None or not run.legacy_data or not run.checkpoint.exists():
        return _read(source, image_size, pixel_max)
    trained_on = load_checkpoint(run.checkpoint).identity.data
    try:
        data = _read(source, image_size, pixel_max)
    except ValueError as refusal:
        if (then := _as_then(source, run, image_size, trained_on, str(refusal))) is None:
            raise
        return then
    if data_digest(data) == trained_on:
        return data
    if then := _as_then(source, run, image_size, trained_on, _READ_DIFFERENTLY):
        return then
    if isinstance(source, Data) and source.source is None and source.train.in_memory:
        raise ValueError(
            f"this is not the data that {run.root} was trained on. If the arrays are the same, dpadv 0.3 read them "
            "differently: give them unconverted, as ((x_train, y_train), (x_test, y_test))"
        )
    return data


def overlap_in(data: Data) -> SharedRecordsError | None:
    """The error for a test set that holds training records, if this one does."""
    try:
        with secret_rng(PUBLIC_KEY, torch.device("cpu")):
            data.check_apart()
    except SharedRecordsError as error:
        return error
    return None


def data_digest(data: Data) -> str:
    with secret_rng(PUBLIC_KEY, torch.device("cpu")):  # a Dataset's random transforms must hash alike each time
        return data.digest()


def _read(source: Source, image_size: int | None, pixel_max: float | None) -> Data:
    if isinstance(source, Data):
        return source
    if isinstance(source, str | Path):
        return load_data(source, image_size=image_size, pixel_max=pixel_max)
    if not isinstance(source, tuple | list) or len(source) != 2:
        raise ValueError("data must be a Data, a name, a path, or (train, test): accuracy needs a public test set")
    train, test = source
    if isinstance(train, tuple) and isinstance(test, tuple) and len(train) == len(test) == 2:
        return Data.from_tensors(train[0], train[1], test[0], test[1])
    return Data.from_datasets(train, test)


def _as_then(source: Source, run: RunFolder, image_size: int | None, digest: str, fault: str) -> Data | None:
    """The data with this `digest`, if that is what the rules of 0.3 make of `source`."""
    classes = read_json(run.figures).get("classes") if run.figures.exists() else None
    if isinstance(source, Data):
        classes, image_size = source.classes, source.image_size
        source = source.source or (dataset_behind(source.train), dataset_behind(source.test))
    try:
        found = Path(locate(source)).resolve() if isinstance(source, str | Path) else source
        data = read_as_0_3(found, image_size, classes)
        if data_digest(data) != digest:
            return None
    except (LookupError, OSError, TypeError, ValueError):  # 0.3 could not have trained on this either
        return None
    path = str(found) if isinstance(found, Path) else None
    return replace(data, source=path, image_size=image_size, legacy_fault=fault)
