"""The few things that the processes of one `torch.distributed` run say to each other."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")


class Ranks:
    """Works as a world of one when torch.distributed is off."""

    def __init__(self) -> None:
        on = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if on else (0, 1)
        # Control messages go between hosts' memory, so that they never wait for a GPU.
        self._control = dist.new_group(backend="gloo") if self.size > 1 else None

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

    def sum_gradients(self, model: nn.Module) -> None:
        """One reduction for a non-private step. The private one's is in the mechanism."""
        if self.size == 1:
            return
        params = [p for p in model.parameters() if p.requires_grad]
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in params])
        dist.all_reduce(flat)
        for param, part in zip(params, flat.split([p.numel() for p in params]), strict=True):
            param.grad = torch.empty_like(param).copy_(part.view(param.shape))
