"""Check a side against the oracle, find each baseline's best settings, and time the sides in turn."""

import contextlib
import copy
import functools
import gc
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from bench import sides
from bench.sides import Setting, Side, Step
from bench.workloads import Loss, Workload
from dpadv.training.hardware import BatchTooLarge
from tests import oracle

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = DEVICE == "cuda"
PHYSICAL_SIZES = (64, 256, 1024, 4096) if ON_GPU else (16, 32, 64, 128, 512, 2048)
OPACUS_MODES = ("ghost", "hooks", "ew", "functorch")
_CHECKED_EXAMPLES = 8
_TOLERANCE = 2e-2 if ON_GPU else 2e-3  # every side leaves cuDNN's TF32 on
_BF16_TOLERANCE = 0.15
_MEMORY_ROWS = 1024 if ON_GPU else 64
_CALLS_TO_RECORD, _SETTLING_SECONDS = 202, 5  # on a CPU; a slower step is timed as an ordinary one
_LEFT_OVER_BYTES = 2**30
_DENSE_BYTES = 2**35 if ON_GPU else 2**32  # the most that a side which materialises every gradient may need


@functools.cache
def _expected(workload: Workload, seed: int) -> tuple[float, dict[str, torch.Tensor]]:
    batch = workload.batch(_CHECKED_EXAMPLES, "cpu", seed)
    return oracle.clip_half(oracle.example_grads(workload.model("cpu"), lambda m, x, y: Loss()(m(x), y), *batch))


def check(side: Side, workload: Workload) -> None:
    """One noiseless step must move the weights by the oracle's clipped sum.

    Now and then a ReLU's input rounds to the other side of 0 than in float64, so a second batch gets a say.
    """
    try:
        _check(side, workload, seed=1)
    except AssertionError:
        _check(side, workload, seed=2)


def _check(side: Side, workload: Workload, seed: int) -> None:
    bound, expected = _expected(workload, seed)
    # Copies of the checked examples fill a physical batch, so a compiled side is checked at the shape it is timed at.
    copies = (side.physical or 0) // _CHECKED_EXAMPLES if side.make is sides.compiled_vmap else 1
    x, y = (torch.cat([column] * copies) for column in workload.batch(_CHECKED_EXAMPLES, DEVICE, seed))
    rate = 1e3  # so that the change stands clear of the weights' own rounding
    model, step = side.prepare(
        Setting(workload.model(DEVICE), x, y, noise=0.0, bound=bound, lr=rate, bf16=workload.bf16)
    )
    before = copy.deepcopy(model.state_dict())
    step()
    moved = {name: (before[name] - model.state_dict()[name]).cpu() * _CHECKED_EXAMPLES / rate for name in expected}
    if workload.bf16:  # a small parameter's gradient can be mostly rounding, so the step is judged as a whole
        oracle.assert_same({"all": oracle.flat(moved)}, {"all": oracle.flat(expected)}, _BF16_TOLERANCE)
    else:
        oracle.assert_same(moved, expected, _TOLERANCE)


def check_attacks(workload: Workload) -> None:
    """Each attack must raise the loss as far as the ordinary loop does."""
    model, (x, y) = workload.model(DEVICE), workload.batch(_CHECKED_EXAMPLES, DEVICE)
    attacks = sides.ordinary_pgd, sides.tuned_pgd, sides.our_pgd
    usual, *others = ((Loss()(model(attack(model, x, y)), y) - Loss()(model(x), y)).item() for attack in attacks)
    assert min(others) > 0.9 * usual > 0


def seconds(step: Step) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - start


def prepared(side: Side, workload: Workload, batch: int, adversarial: bool = False) -> Step:
    if ON_GPU and torch.cuda.memory_allocated() > _LEFT_OVER_BYTES:
        gc.collect()  # an earlier side's hooks hold its tensors in a cycle
    return side.prepare(
        Setting(workload.model(DEVICE), *workload.batch(batch, DEVICE), adversarial, bf16=workload.bf16)
    )[1]


@functools.cache
def _dense_bytes(workload: Workload, rows: int) -> int:
    return 4 * rows * sum(param.numel() for param in workload.model("cpu").parameters())


def materialises_too_much(workload: Workload, rows: int) -> bool:
    return _dense_bytes(workload, rows) > _DENSE_BYTES


@functools.cache
def _is_right(side: Side, workload: Workload) -> bool:
    try:
        check(side, workload)
    except Exception as error:
        print(f"left out: {side.name} ({side.detail}): {type(error).__name__}", file=sys.stderr)
        return False
    return True


def _step_time(side: Side, workload: Workload, batch: int) -> float:
    """An estimate from one physical batch and from two, so that trying a setting does not cost a whole step."""
    size = side.physical or batch

    def best_time(rows: int) -> float:
        step = prepared(side, workload, rows)
        first = seconds(step)
        return min(seconds(step) for _ in range(1 if first > 0.3 else 3))

    try:
        if batch <= 2 * size:
            return best_time(batch)
        one, two = best_time(size), best_time(2 * size)
    except torch.OutOfMemoryError:
        return np.inf
    return one + max(two - one, one / 4) * (batch / size - 1)


def _sizes(batch: int) -> list[int]:
    return sorted({min(size, batch) for size in PHYSICAL_SIZES if batch <= 128 * size})


@functools.cache
def best_split(name: str, make: Callable[[Setting], Step], workload: Workload, batch: int) -> Side:
    return _fastest([Side(name, make, size, str(size)) for size in _sizes(batch)], workload, batch)


def _fastest(options: Sequence[Side], workload: Workload, batch: int) -> Side:
    """Whole steps decide between the best three estimates."""
    if len(options) == 1:
        return options[0]
    estimates = {side: _step_time(side, workload, batch) for side in options}
    finalists = sorted((side for side in options if estimates[side] < np.inf), key=estimates.get)[:3]
    times = _times(finalists, workload, min(batch, 2048), adversarial=False, budget=2, least_rounds=1)
    return finalists[int(np.argmin([np.median(each) for each in times]))]


@functools.cache
def tuned_opacus(workload: Workload, batch: int, compile: bool) -> Side | None:
    """The fastest mode and physical batch that gives the right result, if there is one."""

    def option(mode: str, size: int | None) -> Side:
        make = sides.compiled_vmap if mode == "compiled" else _opacus_in(mode)
        return Side("Opacus tuned", make, size, f"{mode}, {size}" if size else mode, for_opacus=mode != "compiled")

    def sizes(mode: str) -> list[int]:
        return [size for size in _sizes(batch) if mode == "ghost" or not materialises_too_much(workload, 3 * size)]

    modes = [mode for mode in OPACUS_MODES if _is_right(option(mode, None), workload)]
    # A mode that is more than twice as slow as the best at a middling size is not tried at the others.
    trial = {mode: _step_time(option(mode, min(batch, PHYSICAL_SIZES[1])), workload, batch) for mode in modes}
    options = [option(mode, size) for mode in modes if trial[mode] < 2 * min(trial.values()) for size in sizes(mode)]
    if compile:
        # Each size compiles anew, so there is one: the largest whose gradients would stay near the cache.
        small = [size for size in PHYSICAL_SIZES[1:4] if _dense_bytes(workload, size) <= _DENSE_BYTES // 64]
        compiled = option("compiled", max([PHYSICAL_SIZES[1], *(size for size in small if size <= batch)]))
        options += [compiled] if _is_right(compiled, workload) else []
    return _fastest(options, workload, batch) if options else None


@functools.cache
def _opacus_in(mode: str) -> Callable[[Setting], Step]:
    return functools.partial(sides.with_opacus, mode=mode, tuned=True)


def contenders(workload: Workload, batch: int, compile: bool) -> list[Side]:
    """The sides of one row, each of which has matched the oracle."""
    tuned = tuned_opacus(workload, batch, compile)
    ours = [best_split("drop-in", sides.drop_in, workload, batch), Side("functional", sides.functional)]
    ours += [Side("trainer", sides.trainer)] if workload.is_images else []
    for side in ours:
        check(side, workload)
    as_written = Side("Opacus as written", sides.with_opacus, for_opacus=True)
    fits = (
        batch <= 8 * PHYSICAL_SIZES[-2]
        and not materialises_too_much(workload, batch)
        and _is_right(as_written, workload)
    )
    unsplit = [as_written, Side("drop-in as written", sides.drop_in)] if fits else []
    return [best_split("non-private", sides.non_private, workload, batch), *unsplit, *filter(None, [tuned]), *ours]


def alternate(steps: list[Step], budget: float, least_rounds: int = 3) -> list[list[float]]:
    """Each step's times, after a warm-up, taken in turn so that all see the same state of the machine."""
    for step in steps * (3 if ON_GPU else 1):  # a CUDA graph is captured on the third run
        step()
    gc.collect()
    rounds, deadline = [], time.monotonic() + budget
    while len(rounds) < least_rounds or (time.monotonic() < deadline and len(rounds) < 50):
        rounds.append([seconds(step) for step in steps])
    return np.transpose(rounds).tolist()


def _times(
    found: list[Side], workload: Workload, batch: int, adversarial: bool, budget: float, least_rounds: int = 3
) -> list[list[float]]:
    """The sides take turns if the device has room for them all, and otherwise each has it to itself."""

    def settled(side: Side) -> Step:
        step = prepared(side, workload, batch, adversarial)
        deadline = time.monotonic() + _SETTLING_SECONDS
        for _ in range(_CALLS_TO_RECORD if side.make is sides.trainer and not ON_GPU else 0):
            if time.monotonic() < deadline:
                step()
        return step

    with contextlib.suppress(torch.OutOfMemoryError, BatchTooLarge):
        return alternate(list(map(settled, found)), budget, least_rounds)
    times = []
    for side in found:
        gc.collect()
        torch.cuda.empty_cache()
        times += alternate([settled(side)], budget / len(found), least_rounds)
    return times


def peak_bytes(side: Side, workload: Workload, rows: int) -> int:
    """The most memory that tensors hold at once, from building the model to the end of a second step."""
    side = replace(side, physical=rows)

    def run() -> None:
        step = prepared(side, workload, rows)
        step()
        step()

    gc.collect()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max())


@dataclass(frozen=True)
class Timing:
    side: str
    detail: str
    seconds: tuple[float, float, float]  # the 20%, 50% and 80% quantiles
    rounds: int
    peak_bytes: int | None


def time_row(workload: Workload, batch: int, adversarial: bool, compile: bool, budget: float) -> list[Timing]:
    found = contenders(workload, batch, compile)
    if adversarial:
        check_attacks(workload)
    times = _times(found, workload, batch, adversarial, budget)

    def memory(side: Side) -> int | None:
        wanted = (
            (ON_GPU or batch <= _MEMORY_ROWS)
            and not adversarial
            and side.make is not sides.compiled_vmap
            and "written" not in side.name
        )
        return peak_bytes(side, workload, min(batch, _MEMORY_ROWS)) if wanted else None

    return [
        Timing(side.name, side.detail, tuple(np.quantile(each, [0.2, 0.5, 0.8]).tolist()), len(each), memory(side))
        for side, each in zip(found, times, strict=True)
    ]
