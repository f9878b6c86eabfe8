"""Keeps the PyTorch versions at the precision that the rounding bound assumes."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def result_dtype(*tensors: Tensor) -> torch.dtype:
    return functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors), torch.float32)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast, and the TF32 or bf16 shortcuts for fp32 products, which would round the operands."""
    backends = torch.backends
    switches = (
        (backends.cuda.matmul, backends.cudnn.conv)
        if device.type == "cuda"
        else (backends.mkldnn.matmul, backends.mkldnn.conv)  # type: ignore[attr-defined]
    )
    lowered = [(switch, value) for switch in switches if (value := switch.fp32_precision) in ("tf32", "bf16")]
    try:
        for switch, _ in lowered:
            switch.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for switch, value in lowered:
            switch.fp32_precision = value


# PyTorch's CPU norm adds in sequence within each vector lane, so its error grows with the length of the row.
_RUN = 256


def sum_of_squares(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Sum the squares along the last dimension in one pass, to within a few dozen ulps at any length."""
    if x.stride(-1) != 1:
        return x.to(dtype).square().sum(-1)
    whole = x.shape[-1] - x.shape[-1] % _RUN
    total = torch.linalg.vector_norm(x[..., whole:], dim=-1, dtype=dtype).square_()
    if whole:
        runs = torch.linalg.vector_norm(x[..., :whole].unflatten(-1, (whole // _RUN, _RUN)), dim=-1, dtype=dtype)
        total += runs.square_().sum(-1)
    return total


def drop_rows(x: Tensor, factors: Tensor) -> Tensor:
    """Return x with the rows whose factor is 0 zeroed, since 0 × inf is NaN."""
    if x.device.type == "cpu" and factors.all():
        return x
    return x.masked_fill((factors == 0).view(-1, *[1] * (x.ndim - 1)), 0)
