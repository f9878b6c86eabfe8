"""CUDA graphs for the attack and the clipping, whose hundreds of launches can take longer than the work itself."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

IGNORED_LABEL = -100  # cross-entropy gives such a row no loss and no gradient
_WARM_UP = 2  # ordinary runs of a shape, in which kernels compile and cuDNN chooses its algorithms

Work = Callable[[], None]


class CudaGraphs:
    """Captures work on one device. The graphs share their memory, so none may leave a result in it."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def warm_up(self, work: Work) -> None:
        usual = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                work()
        finally:
            usual.wait_stream(self._stream)

    def capture(self, work: Work) -> Work:
        """Do the work, and return a function that does it again on whatever its tensors then hold."""
        with torch.cuda.device(self._stream.device):
            graph = torch.cuda.CUDAGraph()
            # Relaxed, because the kernels' pointer tables pin host memory.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="relaxed"):
                work()
        graph.replay()
        return graph.replay


def padded_size(rows: int) -> int:
    """Rounded up by at most a sixteenth, or to 8, so that Poisson batches come in a few shapes."""
    unit = max(8, 2 ** (rows.bit_length() - 5))
    return -(-rows // unit) * unit


class Replayed:
    """`function(images, labels, stream)` on padded batches, each shape from a graph once it has warmed up.

    The function may only write to tensors that outlive it, and must do the same whatever the data holds.
    """

    def __init__(self, function: Callable[[Tensor, Tensor, Tensor], None], graphs: CudaGraphs) -> None:
        self._function, self._graphs = function, graphs
        self._inputs: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._runs: Counter[int] = Counter()
        self._replays: dict[int, Work] = {}

    def __call__(self, x: Tensor, y: Tensor, stream: Tensor) -> None:
        size = padded_size(len(x))
        if size not in self._inputs:
            layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last
            blank = torch.empty(size, *x.shape[1:], dtype=x.dtype, device=x.device, memory_format=layout)
            self._inputs[size] = blank, y.new_empty(size), stream.clone()
        images, labels, own_stream = inputs = self._inputs[size]
        images[: len(x)], labels[: len(x)] = x, y
        images[len(x) :].zero_()
        labels[len(x) :].fill_(IGNORED_LABEL)
        own_stream.copy_(stream)

        self._runs[size] += 1
        if size in self._replays:
            self._replays[size]()
        elif self._runs[size] > _WARM_UP:
            self._replays[size] = self._graphs.capture(lambda: self._function(*inputs))
        else:
            self._graphs.warm_up(lambda: self._function(*inputs))
