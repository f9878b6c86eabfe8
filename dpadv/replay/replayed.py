"""`Replayed`: decides, call by call, between an ordinary step, a fresh recording and a replay."""

from __future__ import annotations

import functools
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dpadv.devices import is_out_of_memory, numeric_settings
from dpadv.replay.cuda_graphs import CudaGraphs
from dpadv.replay.errors import ReplayMismatch, ReplayWarning, Unrecordable
from dpadv.replay.guard import Guard
from dpadv.replay.python_calls import following
from dpadv.replay.trial import Trial
from dpadv_kernels import KernelMismatch
from dpadv_kernels.backend import uses_triton

# Ordinary calls before one is watched. In the first, kernels compile and caches fill. A CPU gains less from a
# recording, so there a shape must have shown that it comes often.
_WARM_UP = {"cuda": 1, "cpu": 3}
# A step on more numbers than this, inputs and weights together, is mostly arithmetic for a CPU. Replay measured at most
# a tenth faster there and recording cost up to eight steps, so it is left to long runs.
_LARGE, _LARGE_WARM_UP = 2**17, 200
_PAID_OFF = 16  # replays, after which a recording that goes stale was still worth making
_MAX_SHAPES = 32


@dataclass
class _Recording:
    """How far one shape of the inputs has come: waiting, then watched (`guard`), then recorded (`replay`)."""

    wait: int
    failures: int = 0
    guard: Guard | None = None
    replay: Callable[[], Any] | None = None
    inputs: Sequence[Tensor] = ()
    replays: int = 0

    def start_over(self) -> None:
        """Wait longer after each failure, so that a model that keeps changing costs little more than ordinary steps."""
        self.failures = 0 if self.replays >= _PAID_OFF else self.failures + 1
        self.wait, self.guard, self.replay, self.inputs, self.replays = 4**self.failures, None, None, (), 0


class Replayed:
    """Calls `step`, a function of tensors that runs `model`, from a recording wherever that gives the same result.

    Whatever varies between calls must be among those tensors. The step may add to the tensors that `sums()` lists,
    update the model's buffers, draw from torch's global generator and return tensors, which last until the next call.
    It runs in the ordinary way if it does anything that a recording would miss, and is recorded afresh once the model,
    or a global that the model reads, has changed. With `exact`, a recording must match to the last bit.

    >>> model = nn.Linear(3, 2).requires_grad_(False)
    >>> predict = Replayed(lambda x: model(x).argmax(1), model)
    >>> all(torch.equal(predict(x), model(x).argmax(1)) for x in torch.randn(10, 4, 3))
    True
    """

    def __init__(
        self,
        step: Callable[..., Any],
        model: nn.Module,
        sums: Callable[[], Sequence[Tensor]] = tuple,
        *,
        exact: bool = False,
    ) -> None:
        self._step, self._model, self._sums, self._exact = step, model, sums, exact
        self._recordings: dict[Hashable, _Recording] = {}
        self._graphs = functools.cache(CudaGraphs)
        self._warned = False

    def __call__(self, *inputs: Tensor) -> Any:
        recording = self._recording_for(inputs)
        if recording is None:
            return self._step(*inputs)
        if recording.guard and not recording.guard.holds():
            recording.start_over()
        if recording.guard and not recording.replay:
            self._record(recording, inputs)
        if recording.replay:
            for own, given in zip(recording.inputs, inputs, strict=True):
                own.copy_(given.detach())
            recording.replays += 1
            return recording.replay()
        if recording.wait:
            recording.wait -= 1
            return self._step(*inputs)
        return self._watch(recording, inputs)

    def _recording_for(self, inputs: Sequence[Tensor]) -> _Recording | None:
        device = inputs[0].device
        if device.type not in _WARM_UP or (device.type == "cpu" and _bypasses_op_list(inputs[0])):
            return None
        shapes = tuple((x.shape, x.stride(), x.dtype, x.device) for x in inputs)
        sums = tuple(total.data_ptr() for total in self._sums())
        key = shapes, sums, torch.is_grad_enabled(), numeric_settings(device)
        if key not in self._recordings:
            if len(self._recordings) == _MAX_SHAPES:
                del self._recordings[min(self._recordings, key=lambda key: self._recordings[key].replays)]
            large = device.type == "cpu" and sum(x.numel() for x in (*inputs, *self._model.parameters())) > _LARGE
            self._recordings[key] = _Recording(_LARGE_WARM_UP if large else _WARM_UP[device.type])
        return self._recordings[key]

    def _watch(self, recording: _Recording, inputs: Sequence[Tensor]) -> Any:
        """An ordinary step, which shows what Python state a recording would depend on."""
        device, guard = inputs[0].device, Guard([self._model])
        stream = self._graphs(device).on_own_stream() if device.type == "cuda" else nullcontext()
        # Only this thread's calls are followed, and on a GPU the backward pass would run in another.
        with stream, _collector_paused(), torch.autograd.set_multithreading_enabled(False), following(guard):
            outputs = self._step(*inputs)
        guard.seal()
        recording.guard = guard
        if guard.obstacle or not guard.holds():
            self._give_up(recording, guard.obstacle or "it changes Python state, such as a counter or a list")
        return outputs

    def _record(self, recording: _Recording, inputs: Sequence[Tensor]) -> None:
        assert recording.guard is not None
        device = inputs[0].device
        trial = Trial([x.detach().clone() for x in inputs], self._sums(), list(self._model.buffers()))
        work = functools.partial(self._step, *trial.inputs)
        try:
            with trial.made_up(seed=0), _collector_paused():
                ops = trial.op_list()
                replay = self._graphs(device).record(work, ops) if device.type == "cuda" else ops.record(work)
            if not recording.guard.holds():
                raise Unrecordable("it replaces a tensor of the model")
            trial.check(work, replay, self._exact)
        except (Unrecordable, Exception) as error:
            # The same step has just run in the ordinary way, so a fault here lies with the recording.
            if isinstance(error, ReplayMismatch | KernelMismatch) or is_out_of_memory(error):
                raise
            self._give_up(recording, str(error).partition("\n")[0])
        else:
            recording.replay, recording.inputs = replay, trial.inputs
            if device.type == "cuda":
                torch.cuda.empty_cache()  # the check's ordinary step took as much as the graph keeps

    def _give_up(self, recording: _Recording, cause: str) -> None:
        recording.start_over()
        if not self._warned:
            self._warned = True
            name = type(self._model).__name__
            message = f"{name} takes ordinary steps, which give the same result as replayed ones but are slower"
            warnings.warn(f"{message}. The cause: {cause}", ReplayWarning, stacklevel=4)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Finalisers would pass for the model's own code, and one that frees a CUDA graph would break a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _bypasses_op_list(x: Tensor) -> bool:
    """An op list holds neither interpreted Triton kernels nor the switch that keeps oneDNN from rounding operands."""
    switches: Any = torch.backends.mkldnn
    return uses_triton(x) or not {switches.matmul.fp32_precision, switches.conv.fp32_precision} <= {"none", "ieee"}
