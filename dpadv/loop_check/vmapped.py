"""An op that the loop ran under torch.vmap, as a function of the tensors that were mapped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dpadv.loop_check.trees import leaves_of, results_in, substituted


@dataclass(frozen=True)
class Vmapped:
    func: Callable[..., Any]
    dims: tuple[int | None, ...]  # one for each leaf of the arguments
    out_dims: tuple[Any, ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mapped = [
            (leaf, dim) for leaf, dim in zip(leaves_of((args, kwargs)), self.dims, strict=True) if dim is not None
        ]
        if not mapped:
            return self.func(*args, **kwargs)

        def one(*examples: Tensor) -> tuple[Tensor, ...]:
            own, dims = iter(examples), iter(self.dims)
            given = substituted((args, kwargs), lambda leaf: leaf if next(dims) is None else next(own))
            return tuple(each for each in results_in(self.func(*given[0], **given[1])) if each is not None)

        tensors, in_dims = zip(*mapped, strict=True)
        return torch.vmap(one, in_dims, self.out_dims or 0, randomness="different")(*tensors)
