"""A null CUDA device: a mock H100 whose kernels do nothing. `python -m tests.null_gpu ARGUMENT...` runs Python on it.

PyTorch's CUDA dispatch, allocator and graphs, and Triton's compiler and launcher, run on it unchanged. It shows
launches, syncs, peak memory, host time and broken captures. It shows no values and no device time: its memory reads
as zero, except that the result of `all()` reads as true. A cuBLAS or cuDNN call counts as one launch.
"""

import ctypes
import hashlib
import importlib.metadata
import operator
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[2]
SOURCE = Path(__file__).with_name("device.c")
SITE = Path(importlib.metadata.distribution("torch").locate_file(""))
HEADERS = [SITE / "nvidia/cu13/include", SITE / "nvidia/cudnn/include", SITE / "triton/backends/nvidia/include"]
CAN_BUILD = sys.platform == "linux" and bool(shutil.which("gcc")) and all(path.is_dir() for path in HEADERS)
LOADED = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "null_gpu_counters")


def environment():
    """The variables under which a new process finds the device, which is compiled if need be."""
    name = hashlib.sha256(SOURCE.read_bytes() + bytes(SITE)).hexdigest()[:16]
    build = Path(tempfile.gettempdir(), f"dpadv-null-gpu-{os.getuid()}-{name}")
    build.mkdir(mode=0o700, exist_ok=True)
    library = build / "libcuda.so.1"
    with FileLock(build / "lock"):
        if not library.exists():
            options = ["-std=gnu2x", "-O2", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{library.name}"]
            includes = [f"-isystem{path}" for path in HEADERS]
            subprocess.run(["gcc", *options, *includes, SOURCE, "-o", library, "-ldl"], check=True)
    return os.environ | {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(build),
        "TRITON_LIBCUDA_PATH": str(build),
        "TRITON_CACHE_DIR": str(build / "triton"),  # tuning here is arbitrary, so a real device must not read it
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # cuDNN's attention is not mocked
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")]),
    }


@dataclass
class Counts:
    """What was asked of the device, in the order of the enum in device.c."""

    launches: int = 0  # kernels launched one by one
    copies: int = 0
    graph_launches: int = 0
    graph_kernels: int = 0  # kernels within the graphs launched
    graph_captures: int = 0
    syncs: int = 0  # waits for the device: .item(), blocking copies, synchronize(), memory given back

    def __sub__(self, earlier):
        return Counts(*map(operator.sub, astuple(self), astuple(earlier)))

    @property
    def share_from_graphs(self):
        return self.graph_kernels / (self.graph_kernels + self.launches)


def total():
    """The counts since the process began."""
    return Counts(*(ctypes.c_int64 * len(fields(Counts))).in_dll(ctypes.CDLL(None), "null_gpu_counters"))


@contextmanager
def counts():
    """Yields a `Counts` that is filled in when the block ends."""
    result, before = Counts(), total()
    yield result
    vars(result).update(vars(total() - before))
