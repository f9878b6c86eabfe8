"""Capturing a step as a CUDA graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dpadv.internals import stop_allocating_to_pool
from dpadv.replay.op_list import OpList


class CudaGraphs:
    """Captures work on one device. The graphs share their memory, so a result lasts until the next replay of any."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._in_use: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """Work must have run on the capturing stream once, so that cuBLAS has its workspace there."""
        torch.cuda.empty_cache()  # memory cached for another stream is of no use here, and a capture cannot free it
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def record(self, work: Callable[[], Any], ops: OpList) -> Callable[[], Any]:
        """Return a function that does the work on whatever its tensors then hold. Nothing runs now."""
        # `ops` refuses what a graph would silently freeze. Under it torch picks slightly different kernels than in an
        # ordinary step, so that capture is thrown away.
        with self._capturing(torch.cuda.CUDAGraph()), ops:
            work()
        with self._capturing(graph := torch.cuda.CUDAGraph()):
            outputs = work()
        self._in_use.add(graph)

        def replay(_kept_alive: object = ops.outside) -> Any:
            graph.replay()
            return outputs

        return replay

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        # A pool ends with its last graph, and cannot be taken up again.
        pool = next((other.pool() for other in self._in_use), None) or torch.cuda.graph_pool_handle()
        with torch.cuda.device(self._device), self.on_own_stream():
            # Relaxed, because the kernels' pointer tables pin host memory.
            graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                yield
            finally:
                try:
                    graph.capture_end()
                except RuntimeError:
                    self._recover(pool)
                    raise

    def _recover(self, pool: Any) -> None:
        """After a broken capture, the allocator and the generator believe that it is still going on."""
        stop_allocating_to_pool(self._device, pool)
        with self._capturing(torch.cuda.CUDAGraph()):
            torch.zeros(1, device=self._device)
