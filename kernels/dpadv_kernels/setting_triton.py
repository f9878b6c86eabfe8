"""A kernel argument that is either a number or a tensor on the device, which a replayed CUDA graph reads afresh."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_NUMBER, _ONE_ELEMENT, _PER_COLUMN = map(tl.constexpr, range(3))


class Setting(NamedTuple):
    source: float | Tensor
    kind: tl.constexpr


def as_setting(value: float | Tensor) -> Setting:
    """Wrap a number, or a contiguous fp32 tensor that holds one value or one for each column."""
    if isinstance(value, Tensor):
        return Setting(value, _PER_COLUMN if value.numel() > 1 else _ONE_ELEMENT)
    return Setting(float(value), _NUMBER)  # Triton would compile again for some ints, but never for a float.


@triton.jit
def read(setting: Setting) -> tl.tensor:
    return setting.source if setting.kind == _NUMBER else tl.load(setting.source)


@triton.jit
def read_columns(setting: Setting, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(setting.source + column, inside, 0.0) if setting.kind == _PER_COLUMN else read(setting)
