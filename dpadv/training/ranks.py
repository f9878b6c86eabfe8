"""The few things that the processes of one `torch.distributed` run say to each other."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from dpadv.privacy.mechanism import world

T = TypeVar("T")


class Ranks:
    """Works as a world of one when torch.distributed is off."""

    def __init__(self) -> None:
        self.rank, self.size = world()
        # Control messages go between hosts' memory, so that they never wait for a GPU.
        self._control: Any = dist.new_group(backend="gloo") if self.size > 1 else None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, indices: Tensor) -> Tensor:
        return indices.tensor_split(self.size)[self.rank]

    def from_leader(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. Every rank gets its result, or its error."""
        if self.size == 1:
            return work()
        message: list[Any] = [None, None]
        if self.leads:
            try:
                message[0] = work()
            except (ValueError, OSError) as error:
                message[1] = error
        dist.broadcast_object_list(message, src=0, group=self._control)
        if message[1] is not None:
            raise message[1]
        return message[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._control)
        return values
