"""The private data loader, and the splitting of its batches into physical ones."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.utils import data

from dpadv.dropin.fetch import Fetch, Job
from dpadv.dropin.keys import RunKeys
from dpadv.dropin.ledger import Ledger
from dpadv.dropin.optimizer import DPOptimizer
from dpadv.dropin.run import PrivateRun
from dpadv.gradients import PrivacyError
from dpadv.privacy.mechanism import world
from dpadv.privacy.randomness import Secrets
from dpadv.privacy.sampling import poisson_sample, secret_permutation

_WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class PrivateLoader(data.DataLoader[Any]):
    """Draws the batches that its run hands out.

    While it is being iterated, the global generators of torch, numpy and Python are secret, so the
    loop's own augmentations and attack starts are too. They are put back when the loop ends.
    """

    def __init__(
        self, dataset: Any, sampling: str, sample_rate: float, generator: torch.Generator | None, **options: Any
    ) -> None:
        _check_records(dataset)
        super().__init__(dataset, **options)
        self.sampling, self.sample_rate = sampling, sample_rate
        self.own_keys = RunKeys(generator)
        self.run = PrivateRun(self.own_keys, Ledger(sampling, sample_rate))
        self.max_physical_batch_size: int | None = None
        self._batches: data.DataLoader[Any] | None = None

    def logical_batches(self, secrets: Secrets) -> Iterator[list[int]]:
        """Batches of a fixed size, as with `poisson_sampling=False`."""
        count = len(self.dataset)  # type: ignore[arg-type]
        shuffled = self.sampling == "shuffled"
        order = secret_permutation(secrets.key("order"), count).tolist() if shuffled else range(count)
        return iter(data.BatchSampler(order, self.batch_size or 1, self.drop_last))

    def num_steps(self) -> int:
        return super().__len__()

    def __len__(self) -> int:
        return self.num_steps() * self.physical_batches_for(self.largest_batch())

    def largest_batch(self) -> int:
        return self.batch_size or 1

    def physical_batches_for(self, rows: int) -> int:
        return math.ceil(rows / self.max_physical_batch_size) if self.max_physical_batch_size else 1

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._batches is None:
            fetch = Fetch(self.dataset, self.collate_fn)
            options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
            self._batches = data.DataLoader(fetch, batch_size=None, sampler=_Jobs(self), collate_fn=tuple, **options)
        self.run.physical_batch = self.max_physical_batch_size
        yield from self.run.hand_out(self._batches, cast(Fetch, self._batches.dataset))


class _Jobs:
    def __init__(self, loader: PrivateLoader) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Job]:
        run = self.loader.run
        secrets = run.sampling_keys.for_epoch()
        for step, indices in enumerate(self.loader.logical_batches(secrets)):
            # The same number for every batch, or a scheduler stepped on each of them would reveal the batch's size.
            parts = self.loader.physical_batches_for(max(len(indices), self.loader.largest_batch()))
            for part in range(parts):
                rows = indices[part * len(indices) // parts : (part + 1) * len(indices) // parts]
                yield Job(rows, part == parts - 1, secrets.key("fetch", step, part), bool(run.check), run.keys.seeded)


class DPDataLoader(PrivateLoader):
    """Each of 1 / `sample_rate` batches an epoch holds each record with probability `sample_rate`.

    Under torch.distributed every rank samples its own share of the records. `distributed`,
    `batch_first`, `rand_on_empty` and `drop_last` are accepted and change nothing.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        sample_rate: float,
        generator: torch.Generator | None = None,
        drop_last: bool = False,
        distributed: bool = False,
        batch_first: bool = True,
        rand_on_empty: bool = False,
        **options: Any,
    ) -> None:
        if not 0 < sample_rate <= 1:
            raise ValueError(f"sample_rate is {sample_rate}, but a probability of inclusion must lie in (0, 1].")
        if chosen := sorted({"batch_size", "shuffle", "sampler", "batch_sampler"} & options.keys()):
            raise ValueError(f"DPDataLoader draws its own batches from sample_rate, so it takes no {chosen[0]}.")
        super().__init__(dataset, "poisson", sample_rate, generator, **options)

    @classmethod
    def from_data_loader(cls, data_loader: data.DataLoader[Any], **options: Any) -> DPDataLoader:
        """The same records and workers, at a rate of 1 / len(data_loader). The loader's generator is not used."""
        records, _, _ = _contents(data_loader)
        return cls(records, sample_rate=1 / len(data_loader), **_options_of(data_loader), **options)

    def logical_batches(self, secrets: Secrets) -> Iterator[list[int]]:
        rank, ranks = world()
        share = len(range(rank, len(self.dataset), ranks))  # type: ignore[arg-type]
        for step in range(self.num_steps()):
            yield (rank + ranks * poisson_sample(secrets.key("sample", step), share, self.sample_rate)).tolist()

    def largest_batch(self) -> int:
        """A size that this rank's share of a batch passes less than once in 10¹² steps, by Bernstein's inequality."""
        share, log_odds = math.ceil(len(self.dataset) / world()[1]), math.log(1e12)  # type: ignore[arg-type]
        mean = share * self.sample_rate
        excess = log_odds / 3 + math.sqrt(log_odds**2 / 9 + 2 * log_odds * mean * (1 - self.sample_rate))
        return min(share, math.ceil(mean + excess))

    def num_steps(self) -> int:
        return math.floor(1 / self.sample_rate + 1e-9)  # 1 / (1 / 93) is just under 93


def private_loader(data_loader: data.DataLoader[Any], poisson_sampling: bool) -> PrivateLoader:
    if isinstance(data_loader, PrivateLoader):
        return data_loader
    if poisson_sampling:
        return DPDataLoader.from_data_loader(data_loader)
    if world()[1] > 1:
        raise PrivacyError("Batches of a fixed size are not accounted across ranks. Use poisson_sampling=True.")
    records, shuffled, batches = _contents(data_loader)
    options = {"batch_size": batches.batch_size, "drop_last": batches.drop_last, **_options_of(data_loader)}
    return PrivateLoader(records, "shuffled" if shuffled else "ordered", 1 / len(data_loader), None, **options)


def _options_of(loader: data.DataLoader[Any]) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in ("collate_fn", *_WORKER_OPTIONS)}


def _contents(loader: data.DataLoader[Any]) -> tuple[Any, bool, data.BatchSampler]:
    """The records that a loader goes through, whether it shuffles them, and its batching."""
    dataset: Any = loader.dataset
    _check_records(dataset)
    batches = loader.batch_sampler
    sampler: Any = batches.sampler if type(batches) is data.BatchSampler else batches
    kind = type(sampler)
    if kind is data.DistributedSampler:
        indices: Any = range(len(dataset))
    elif kind is data.SequentialSampler or (
        kind is data.RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source)
    ):
        indices = range(len(sampler))
    elif kind is data.SubsetRandomSampler:
        indices = [int(index) for index in sampler.indices]
    elif kind in (list, tuple, range) and type(batches) is data.BatchSampler:
        indices = [int(index) for index in sampler]
    else:
        raise PrivacyError(
            f"The loader draws its batches with {kind.__name__ if batches else 'batch_size=None'}, which private "
            "sampling cannot follow: every record must have the same chance. Use batch_size, with a Subset to leave "
            "records out, and put weights in the loss."
        )
    if not len(loader):
        raise ValueError("The loader has no batches: its batch size is larger than its data set, with drop_last.")
    records = dataset if indices == range(len(dataset)) else data.Subset(dataset, indices)
    return records, kind not in (data.SequentialSampler, list, tuple, range), batches  # type: ignore[return-value]


def _check_records(dataset: Any) -> None:
    if isinstance(dataset, data.IterableDataset):
        raise PrivacyError("Records cannot be sampled from an IterableDataset. Use a data set with an index.")
    if not len(dataset):
        raise ValueError("The data set is empty.")
    if _repeats_records(dataset):
        raise PrivacyError("The data set lists a record more than once, which would multiply its influence.")


def _repeats_records(dataset: Any) -> bool:
    if isinstance(dataset, data.Subset):
        return len(set(map(int, dataset.indices))) < len(dataset) or _repeats_records(dataset.dataset)
    if isinstance(dataset, data.ConcatDataset):
        parts = dataset.datasets
        return len(set(map(id, parts))) < len(parts) or any(map(_repeats_records, parts))
    return False


def wrap_data_loader(
    *, data_loader: data.DataLoader[Any], max_batch_size: int, optimizer: DPOptimizer
) -> PrivateLoader:
    """The loader's batches in parts of at most `max_batch_size`. The optimizer updates after each batch's last."""
    if max_batch_size < 1:
        raise ValueError(f"The physical batch size is {max_batch_size}, but it must be at least 1.")
    if not isinstance(data_loader, PrivateLoader) or optimizer.run.ledger not in (None, data_loader.run.ledger):
        raise PrivacyError("This is not the optimizer's private loader. Use the one that make_private returned.")
    optimizer.run.take_in_loader(data_loader)
    split = copy.copy(data_loader)
    split.max_physical_batch_size, split._batches = max_batch_size, None
    return split


class BatchMemoryManager:
    """`with BatchMemoryManager(...) as loader`: see `wrap_data_loader`."""

    def __init__(
        self, *, data_loader: data.DataLoader[Any], max_physical_batch_size: int, optimizer: DPOptimizer
    ) -> None:
        self._loader = wrap_data_loader(
            data_loader=data_loader, max_batch_size=max_physical_batch_size, optimizer=optimizer
        )

    def __enter__(self) -> PrivateLoader:
        return self._loader

    def __exit__(self, *exception: object) -> None:
        """A half-done batch needs no cleaning up: the optimizer drops it when the next epoch begins."""
