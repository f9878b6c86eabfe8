"""Runs and compiles Triton kernels without a GPU. Every private Triton name that the tests use is here."""

import importlib.util
import os
import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, SimpleNamespace
from unittest import mock

import numpy as np
import pytest

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


def backend_override(name):
    return mock.patch.dict(os.environ, DPADV_BACKEND=name)


@contextmanager
def interpreter():
    """Send every op to its Triton kernel, interpreted on the CPU. Yields the names of the kernels launched so far.

    TRITON_INTERPRET=1 must be set before Triton is imported, and then holds for the whole process. This can be
    entered at any time, and leaves nothing behind.
    """
    pytest.importorskip("triton")
    import triton.language as tl
    from triton.runtime import JITFunction
    from triton.runtime import interpreter as internals

    from dpadv_kernels import tiles_triton

    launched, functions = [], {}

    def interpreted(jitted):
        if jitted.fn not in functions:
            functions[jitted.fn] = internals.InterpretedFunction(jitted.fn)
        return functions[jitted.fn]

    def launch(kernel, *args, **kwargs):
        launched.append(kernel.__name__)
        interpreted(kernel).run(*args, **kwargs)

    def call(jitted, *args, **kwargs):
        return interpreted(jitted).rewrite()(*args, **kwargs)

    with ExitStack() as stack:
        # Patched once here; the interpreter would do it again at every call, which takes most of its time.
        scope = internals._patch_lang(FunctionType((lambda: None).__code__, {"tl": tl, "core": tl.core}))
        stack.callback(scope.restore)
        # Triton 3.6 calls int() on a one-element array, which numpy 2.4 refuses.
        scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        for context in (
            mock.patch.object(internals, "_patch_lang", lambda _: SimpleNamespace(restore=lambda: None)),
            mock.patch.object(JITFunction, "__call__", call),
            mock.patch.object(JITFunction, "run", launch),
            mock.patch.object(tiles_triton, "INTERPRETED", tl.constexpr(True)),
            mock.patch.object(internals.InterpreterBuilder, "create_dot", _tensor_core_product),
            backend_override("triton"),
            np.errstate(all="ignore"),
        ):
            stack.enter_context(context)
        yield launched


def _tensor_core_product(builder, left, right, total, precision, *_):
    """Multiply as a GPU does: one TF32 pass drops 13 bits of each operand, and each entry is summed 8 terms at a time.

    The interpreter's own product ignores the precision, and its rounding depends on the shape of the tile.
    """
    left, right, result = left.data, right.data, total.data
    if precision.name == "TF32" and left.dtype == np.float32:
        left, right = ((x.view(np.int32) & -0x2000).view(np.float32) for x in (left, right))
    left, right = left.astype(np.float64), right.astype(np.float64)
    for k in range(0, left.shape[-1], 8):
        result = (result + left[..., k : k + 8] @ right[..., k : k + 8, :]).astype(total.data.dtype)
    return type(total)(result, total.dtype.scalar)


@contextmanager
def config_number(index):
    """Make every tuned kernel take its `index`-th config, or its last. Yields the configs on offer, for each launch."""
    offered = []

    def pick(kernel, configs, *args, **kwargs):
        offered.append(configs)
        return configs[min(index, len(configs) - 1)]

    with ExitStack() as stack:
        for name in ("direct", "gram", "outer_sum"):
            module = pytest.importorskip(f"dpadv_kernels.{name}_triton")
            stack.enter_context(mock.patch.object(module, "best_config", pick))
        yield offered


MOST_CONFIGS = 3


@dataclass(frozen=True)
class Binary:
    name: str
    hash: str
    shared_bytes: int
    stack_bytes: int
    registers: int
    ptx: str
    cubin: bytes

    def sass(self):
        return _cuobjdump(self.cubin, "-sass")


def _cuobjdump(cubin, option):
    import triton

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, path], text=True, stderr=subprocess.PIPE
        )


@contextmanager
def compiler(capability):
    """Compile every launch for a GPU of this capability (80, 90) and run none. Yields the binaries so far."""
    pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    binaries, run = [], JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        compiled = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        cubin = compiled.asm["cubin"]
        registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", _cuobjdump(cubin, "-res-usage")).groups()
        shared, ptx = compiled.metadata.shared, compiled.asm["ptx"]
        binaries.append(Binary(compiled.name, compiled.hash, shared, int(stack), int(registers), ptx, cubin))

    stub = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps its binaries by device.
        get_current_stream=lambda _: 0,
    )
    with (
        mock.patch.object(driver, "_active", stub),
        mock.patch.object(JITFunction, "run", compile_only),
        backend_override("triton"),
    ):
        yield binaries
