"""Keeps the PyTorch versions at the precision that the rounding bound assumes."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dpadv_kernels.registry import can_read


def result_dtype(*tensors: Tensor) -> torch.dtype:
    return functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors} - {torch.float32}, torch.float32)


def without_autocast(device_type: str) -> AbstractContextManager[Any]:
    """Entering torch.autocast takes as long as several small ops, so it is entered only to turn it off."""
    return torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext()


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Switch off autocast, and the TF32 or bf16 shortcuts for fp32 products, which would round the operands."""
    backends: Any = torch.backends
    on_cuda = device.type == "cuda"
    switches = [backends.cuda.matmul] if on_cuda else [backends.mkldnn.matmul, backends.mkldnn.conv]
    changes: list[tuple[Any, str, Any]] = [
        (switch, "fp32_precision", "ieee") for switch in switches if switch.fp32_precision in ("tf32", "bf16")
    ]
    if on_cuda:
        # cuDNN may convolve by FFT or Winograd, whose errors the allowance does not bound.
        changes.append((backends.cudnn, "enabled", False))
    return _changed(changes, device) if changes else without_autocast(device.type)


@contextmanager
def _changed(changes: list[tuple[Any, str, Any]], device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        stack.enter_context(without_autocast(device.type))
        yield


# Libraries may add in sequence, so that the error grows with the number of terms. Longer sums are cut into runs.
LONGEST_RUN = 256


def sum_of_squares(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Sum the squares along the last dimension in one pass, to within a few dozen ulps at any length."""
    if x.stride(-1) != 1:
        return x.to(dtype).square().sum(-1)
    if x.shape[-1] <= 2 * LONGEST_RUN:
        return torch.linalg.vector_norm(x, dim=-1, dtype=dtype).square_()
    whole = x.shape[-1] - x.shape[-1] % LONGEST_RUN
    runs = torch.linalg.vector_norm(
        x[..., :whole].unflatten(-1, (whole // LONGEST_RUN, LONGEST_RUN)), dim=-1, dtype=dtype
    )
    total = runs.square_().sum(-1)
    return total if whole == x.shape[-1] else total.add_(sum_of_squares(x[..., whole:], dtype))


def product_in_runs(left: Tensor, right: Tensor, run: int = LONGEST_RUN) -> Tensor:
    """Return left @ right, added up from short products: a library may sum a long one in sequence, and lose more."""
    runs = zip(left.split(run, -1), right.split(run, -2), strict=True)
    return functools.reduce(Tensor.add_, itertools.starmap(torch.matmul, runs))


def round_to_tf32(x: Tensor) -> Tensor:
    """Round fp32 values as the kernels do under `tf32=True`: to 11 significant bits, with ties away from zero."""
    if x.dtype != torch.float32:
        return x
    return torch.where(x.isnan(), x, ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32))


_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def drop_rows(factors: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Return the tensors with the rows whose factor is 0 zeroed, since 0 × inf is NaN. They may be the same objects."""
    if can_read(factors) and factors.all():
        return list(tensors)
    # Clearing the bits is vectorised on a CPU. `masked_fill` is not, and measured 3 to 10 times slower.
    masks = {size: (factors != 0).to(_INTEGERS[size]).neg_() for size in {x.element_size() for x in tensors}}
    pairs = ((x, masks[x.element_size()].view(-1, *[1] * (x.ndim - 1))) for x in tensors)
    return [(x.view(mask.dtype) & mask).view(x.dtype) for x, mask in pairs]
