"""Each kernel beside its PyTorch version and beside its floor: a copy of as many bytes, or a matmul of as many FLOPs.

Run with `pytest bench/test_kernels.py`. Without a GPU only the PyTorch versions and the floors run, on smaller sizes.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import dpadv_kernels as kernels
from dpadv_kernels.precision import round_to_tf32
from tests.kernels.cases import Case, exact_gradients, square
from tests.kernels.harness import backend_override
from tests.kernels.test_noise import KEY, exact_noise
from tests.kernels.test_project import exact_step

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BATCH, PARAMETERS = (256, 1 << 26) if ON_GPU else (16, 1 << 20)
CALLS = 10 if ON_GPU else 1  # Queued between two waits, as in training.


@dataclass(frozen=True)
class Job:
    """`run` is timed; `checked` returns a fresh result and the float64 value that it must match."""

    run: Callable
    checked: Callable
    moved_bytes: int = 0
    flops: int = 0
    dtype: torch.dtype = torch.float32
    tolerance: float = 1e-4


def pair_job(op, shape, outputs, window, precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    a, g, _ = Case((BATCH, *shape), outputs, window, dtypes=(dtype, dtype)).make(DEVICE)
    if precision == "tf32":  # Rounded here too, so that the exact values are those of the pair that the kernel sees.
        a, g = round_to_tf32(a), round_to_tf32(g)
    call = partial(op, window=window, tf32=precision == "tf32")
    pair, exact = kernels.pairs.make_pair(a, g, window), exact_gradients(a[-2:], g[-2:], window)
    per_row = pair.rows * (pair.inputs + pair.outputs) if op is kernels.gram_sq_norms else pair.inputs * pair.outputs
    sizes = {"moved_bytes": a.nbytes + g.nbytes, "flops": 2 * BATCH * pair.rows * per_row, "dtype": dtype}
    if op is kernels.outer_products:
        sizes["moved_bytes"] += 4 * BATCH * exact[0].numel()
        return Job(lambda: call(a, g), lambda: (call(a, g)[-2:], exact), **sizes)
    if op is not kernels.outer_weighted_sum:
        sq_norms = exact.flatten(1).square().sum(1) + kernels.rounding_allowance(a[-2:], g[-2:], window).cpu()
        return Job(lambda: call(a, g), lambda: (call(a, g)[-2:], sq_norms), tolerance=1e-3, **sizes)
    out, factors = torch.zeros(exact.shape[1:], device=DEVICE), torch.ones(BATCH, device=DEVICE)

    def checked():
        call(a, g, factors * (torch.arange(BATCH, device=DEVICE) >= BATCH - 2), out.zero_())
        return out, exact.sum(0)

    return Job(lambda: call(a, g, factors, out), checked, **sizes)


def dense_job(summed):
    grads = [torch.randn(BATCH, PARAMETERS // parts, device=DEVICE) for parts in (64, 100, 1000, 10_000)]
    factors, out = torch.rand(BATCH, device=DEVICE), [torch.zeros_like(grad[0]) for grad in grads]

    def run():
        return kernels.dense_weighted_sum(grads, factors, out) if summed else kernels.dense_sq_norms(grads)

    def checked():
        result, rows = run(), grads[1].double()
        return (out[1], factors.double() @ rows) if summed else (result[1], rows.square().sum(1))

    return Job(run, checked, sum(grad.nbytes for grad in grads))


def step_job(rule, slots):
    sums, params, *slot_lists = ([*torch.zeros(16, PARAMETERS // 16, device=DEVICE)] for _ in range(2 + slots))
    state = kernels.stream_state(KEY, DEVICE)

    def run():
        if rule is None:
            return kernels.add_noise(sums, state, 1.0, 0.5)
        return kernels.noisy_step(params, sums, state, 1.0, 0.5, rule, slot_lists)

    def checked():
        run()
        grad = 0.5 * exact_noise(1)
        if rule is None:
            return sums[0][: len(grad)], grad
        return params[0][: len(grad)], -rule.lr * (grad / (grad.abs() + rule.eps) if slots == 2 else grad)

    return Job(run, checked, 8 * PARAMETERS * (1 if rule is None else 2 + slots), tolerance=1e-3)


def project_job(norm, side):
    x = torch.rand(PARAMETERS // (3 * side * side), 3, side, side, device=DEVICE)
    grad = torch.randn_like(x)
    settings = {"step_size": 0.2, "radius": 0.1, "norm": norm, "lower": 0, "upper": 1}
    x_adv = x.clone()

    def run():
        return kernels.project_step(x_adv, grad, x, **settings)

    return Job(run, lambda: (run()[-2:], exact_step(x_adv[-2:], grad[-2:], x[-2:], **settings)), 4 * x.nbytes)


JOBS = {
    "dense_sq_norms": (dense_job, False),
    "dense_weighted_sum": (dense_job, True),
    "add_noise": (step_job, None, 0),
    "noisy_step-sgd": (step_job, kernels.SGD(0.1, momentum=0.9), 1),
    "noisy_step-adam": (step_job, kernels.Adam(0.1, eps=0.1), 2),
    "project_step-linf": (project_job, "linf", 32),
    "project_step-l2": (project_job, "l2", 32),
    "project_step-l2-224": (project_job, "l2", 224),
}
LAYERS = {
    "conv-3-20": ((1, 3, 32, 32), 20, square(5, 2), ["outer_products"]),
    "conv-20-50": ((1, 20, 16, 16), 50, square(5, 2), ["outer_products"]),
    "conv-128-128": ((1, 128, 16, 16), 128, square(3, 1), ["direct_sq_norms", "outer_weighted_sum"]),
    "conv-256-256": ((1, 256, 8, 8), 256, square(3, 1), ["gram_sq_norms", "outer_weighted_sum"]),
    "linear": ((1, 3200), 500, None, ["gram_sq_norms", "outer_weighted_sum"]),
    "transformer": ((128, 768), 768, None, ["gram_sq_norms", "outer_weighted_sum"]),
}
for layer, (*geometry, ops) in LAYERS.items():
    for op in ops:
        for precision in ("float32", "tf32", "bfloat16") if ON_GPU else ("float32",):
            JOBS[f"{op}-{layer}-{precision}"] = (pair_job, getattr(kernels, op), *geometry, precision)


def queued(run):
    for _ in range(CALLS):
        run()
    if ON_GPU:
        torch.cuda.synchronize()


def seconds(run):
    queued(run)
    start = time.perf_counter()
    queued(run)
    return time.perf_counter() - start


def floor(job):
    """Return the slower of a copy that moves the job's bytes and a plain matmul that does its FLOPs."""
    source, target = torch.zeros(2, job.moved_bytes // 8, device=DEVICE)
    side = max(round((job.flops / 2) ** (1 / 3) / 16), 1) * 16
    left, right, product = torch.randn(3, side, side, device=DEVICE, dtype=job.dtype)
    return max(lambda: target.copy_(source), lambda: torch.mm(left, right, out=product), key=seconds)


@pytest.mark.parametrize("side", ["triton", "torch", "floor"] if ON_GPU else ["torch", "floor"])
@pytest.mark.parametrize("name", JOBS)
def test_kernel(name, side, benchmark):
    torch.manual_seed(0)
    build, *arguments = JOBS[name]
    job = build(*arguments)
    benchmark.group = name
    benchmark.extra_info.update(
        side=side,
        calls=CALLS,
        moved_bytes=job.moved_bytes,
        flops=job.flops,
        device=torch.cuda.get_device_name() if ON_GPU else "cpu",
        torch=torch.__version__,
    )
    with backend_override("torch" if side == "floor" else side):
        if side != "floor":
            result, exact = (x.cpu().double() for x in job.checked())
            torch.testing.assert_close(result, exact, rtol=0, atol=job.tolerance * exact.abs().max().item())
        # The PyTorch version draws its noise on the host, which takes seconds at a GPU's sizes.
        rounds = 1 if ON_GPU and side == "torch" and build is step_job else 10
        benchmark.pedantic(
            queued, (floor(job) if side == "floor" else job.run,), rounds=rounds, warmup_rounds=rounds // 10
        )
