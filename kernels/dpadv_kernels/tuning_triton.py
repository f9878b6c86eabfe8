"""Picks a kernel's config with `triton.autotune`, on scratch memory and in a few launches.

The decorator form would not do: it tunes on the caller's own buffers, tunes during a CUDA graph's capture, and cannot
size an output by the config that it chose.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton

from dpadv_kernels.backend import OPTIONS

# A launch of fewer operations takes tens of microseconds, and each config takes seconds to compile.
_FLOPS_WORTH_TUNING = 1 << 32
_TIMED_LAUNCHES = 2

_chosen: dict[Hashable, triton.Config] = {}


class Plan(NamedTuple):
    """What a launch needs under one config."""

    programs: int
    out_size: int  # fp32 elements


def best_config(
    kernel: Any,
    configs: Sequence[triton.Config],
    plan: Callable[[dict[str, Any]], Plan],
    arguments: dict[str, Any],
    *,
    device: torch.device,
    key: Hashable,
    flops: int,
) -> triton.Config:
    """Return the fastest of `configs` for `key`, or the first where tuning is not safe or would not pay.

    `kernel` must write to nothing but its argument `out`, which `arguments` leaves out: the tuner supplies its own.
    `plan` takes a config's constants. `key` describes the layer, and must not hold the batch size.
    """
    # Timings vary from run to run, and a config sets the order in which a sum is rounded.
    if len(configs) == 1 or torch.are_deterministic_algorithms_enabled():
        return configs[0]
    key = (kernel.__name__, device, key)
    if key not in _chosen:
        if flops < _FLOPS_WORTH_TUNING or not _can_time(device):
            return configs[0]
        scratch = torch.empty(max(plan(c.kwargs).out_size for c in configs), dtype=torch.float32, device=device)
        tuner = triton.autotune(list(configs), key=[], do_bench=_milliseconds)(kernel)
        tuner[lambda constants: (plan(constants).programs,)](out=scratch, **arguments, **OPTIONS)
        _chosen[key] = tuner.best_config
    return _chosen[key]


def _can_time(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def _milliseconds(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    """Stands in for Triton's timer, which launches each config hundreds of times."""
    launch()  # Compiles, and keeps the device busy while the timed launches are queued.
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(_TIMED_LAUNCHES):
        launch()
    end.record()
    end.synchronize()
    return [start.elapsed_time(end) / _TIMED_LAUNCHES] * len(quantiles)
