"""Checks each kernel against its PyTorch version, once for each CUDA device, before any of them is trusted.

A kernel joins the check through `@case`; `contact_cases.py` has examples.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor


class KernelMismatch(RuntimeError):
    """A kernel's result differed from its PyTorch version's. Every later use of the kernels on that device raises."""


@dataclass(frozen=True)
class Inputs:
    """Makes up a case's inputs. The kernel's run and the reference run get the same values."""

    device: torch.device
    dtype: torch.dtype
    is_reference: bool
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return standard normal values on the device, in the case's dtype unless another is given."""
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32)
        return values.to(dtype or self.dtype).to(self.device)

    def tensor(self, values: float | Sequence[float]) -> Tensor:
        """Return these values on the device, in fp32."""
        return torch.tensor(values, dtype=torch.float32).to(self.device)


Run = Callable[[Inputs], Sequence[Tensor]]


@dataclass(frozen=True)
class _Case:
    name: str
    dtype: torch.dtype
    run: Run


_cases: list[_Case] = []


def case(name: str, *dtypes: torch.dtype) -> Callable[[Run], Run]:
    """Add a function to the check, once for each dtype (by default fp32 and bf16). A mismatch is reported as `name`.

    The function calls public ops on small inputs and returns their results. It runs on the device through the
    kernels, and on the CPU through PyTorch. Each variant of a kernel that it reaches is compiled at start-up.
    """

    def add(run: Run) -> Run:
        _cases.extend(_Case(name, dtype, run) for dtype in dtypes or (torch.float32, torch.bfloat16))
        return run

    return add


class _Route(threading.local):
    backend = ""  # Set only in the checking thread, where it overrides every other choice.


route = _Route()
_CHECKED_DEVICE_TYPES = ("cuda",)
_wrong: dict[torch.device, list[str]] = {}  # For each device checked so far, the cases that failed.
_lock = threading.Lock()


def vouch_for(device: torch.device) -> None:
    """Raise `KernelMismatch` unless the kernels pass on this device. During a graph's capture, the check waits."""
    if device not in _wrong:
        if device.type not in _CHECKED_DEVICE_TYPES or (device.type == "cuda" and _is_capturing(device)):
            return
        # A new thread has none of the caller's autocast, grad mode, vmap levels or dispatch modes.
        with _lock, ThreadPoolExecutor(1) as pool:
            if device not in _wrong:
                _wrong[device] = pool.submit(_failed_cases, device).result()
    if _wrong[device]:
        raise KernelMismatch(
            f"On {device}, the Triton kernels behind {', '.join(_wrong[device])} gave other values than PyTorch on "
            "made-up inputs, so neither the gradients nor the privacy guarantee could be trusted. "
            "Set DPADV_BACKEND=torch to train without the kernels."
        )


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _failed_cases(device: torch.device) -> list[str]:
    # The caller may be autograd's own worker, which cannot run a case's backward pass while it waits for this one.
    with torch.autograd.set_multithreading_enabled(False), torch.cuda.device(device if device.type == "cuda" else -1):
        route.backend = "torch"
        expected = [_values_and_tolerances(c.run(Inputs(torch.device("cpu"), c.dtype, True))) for c in _cases]
        route.backend = "triton"
        actual = [x.detach().flatten().float() for c in _cases for x in c.run(Inputs(device, c.dtype, False))]
        # One comparison on the device covers every case, which keeps the check to few launches.
        values, tolerances = torch.cat(expected, 1).to(device)
        agrees = (torch.cat(actual) - values).abs_() <= tolerances
        if agrees.all():
            return []
        parts = agrees.split([x.shape[1] for x in expected])
        return [f"{c.name} ({c.dtype})" for c, part in zip(_cases, parts, strict=True) if not part.all()]


_TOLERANCE = 1e-4  # Of a result's largest entry. The two routes round differently, by up to about 1e-5 of it.


def _values_and_tolerances(results: Sequence[Tensor]) -> Tensor:
    """Return [2, N]: all the results' entries, and by how much each may differ."""
    columns = []
    for result in results:
        values = result.detach().flatten().float()
        share = max(_TOLERANCE, 2 * torch.finfo(result.dtype).eps) if result.is_floating_point() else 0
        columns.append(torch.stack([values, (share * values.abs().max()).expand_as(values)]))
    return torch.cat(columns, 1)
