"""The check at first contact, run through the interpreter as if the CPU were a new device."""

import importlib
import pkgutil
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dpadv_kernels as kernels
from dpadv_kernels import KernelMismatch, check_kernels, contact
from tests.kernels.harness import backend_override, interpreter


@pytest.fixture
def launched(monkeypatch):
    monkeypatch.setattr(contact, "_CHECKED_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(contact, "_wrong", {})
    with interpreter() as names:
        yield names


def only(monkeypatch, *names):
    monkeypatch.setattr(contact, "_cases", [case for case in contact._cases if case.name in names])


def test_every_kernel_is_checked_once_and_no_generator_moves(launched):
    before = torch.get_rng_state()
    check_kernels("cpu")
    modules = [m.name for m in pkgutil.iter_modules(kernels.__path__) if m.name.endswith("_triton")]
    names = {name for m in modules for name in vars(importlib.import_module(f"dpadv_kernels.{m}"))}
    assert set(launched) == {name for name in names if name.endswith("_kernel")}
    assert torch.equal(torch.get_rng_state(), before)
    launched.clear()
    check_kernels("cpu")
    assert not launched


def test_nothing_is_checked_on_the_pytorch_route(launched):
    with backend_override("torch"):
        check_kernels("cpu")
    assert not launched


@pytest.mark.parametrize(
    ("op", "module", "name", "fault"),
    [
        ("outer_products with tf32", "tiles_triton", "round_to_tf32", lambda x: x),
        ("gram_sq_norms", "gram_triton", "multiply", lambda left, right, total, _: total),
        ("dense_sq_norms", "dense_triton", "sum_run", lambda values, count: float("nan")),
        ("uniform", "chacha_triton", "_double_round", lambda x: x),
        ("add_noise", "noise_triton", "_TURN", 6.2),
    ],
)
def test_a_wrong_kernel_is_named_and_stops_every_step(op, module, name, fault, launched, monkeypatch):
    only(monkeypatch, op, "clip_factors")
    param, total, state = torch.ones(3), torch.ones(3), kernels.stream_state(bytes(32), "cpu")

    def step():
        kernels.noisy_step([param], [total], state, 1.0, 1.0, kernels.SGD(0.1), [])

    with mock.patch(f"dpadv_kernels.{module}.{name}", fault), pytest.raises(KernelMismatch, match=op) as caught:
        step()
    assert "DPADV_BACKEND=torch" in str(caught.value) and "clip_factors" not in str(caught.value)
    for again in (step, lambda: check_kernels("cpu")):
        with pytest.raises(KernelMismatch, match=op):
            again()
    assert (param == 1).all() and (total == 1).all()
    with backend_override("torch"):
        step()


def test_a_check_that_crashes_surfaces_and_is_tried_again(launched, monkeypatch):
    only(monkeypatch, "clip_factors")
    with mock.patch("dpadv_kernels.clip_triton.factors", side_effect=MemoryError), pytest.raises(MemoryError):
        check_kernels("cpu")
    check_kernels("cpu")
    assert launched == ["_factors_kernel"]


class RefusesEveryOp(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} would have been recorded")


def in_backward(run):
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: run())
    (2 * x).backward()


def within(context):
    def call(run):
        with context():
            run()

    return call


PLACES = {
    "autocast": within(lambda: torch.autocast("cpu", torch.bfloat16)),
    "no_grad": within(torch.no_grad),
    "inference": within(torch.inference_mode),
    "default-device": within(lambda: torch.device("meta")),
    "recorder": within(RefusesEveryOp),
    "vmap": lambda run: torch.vmap(lambda x: (run(), x)[1])(torch.ones(2)),
    "backward": in_backward,
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_it_may_first_be_reached_anywhere(place, launched, monkeypatch):
    only(monkeypatch, "dense_weighted_sum", "outer_weighted_sum of single rows")
    place(lambda: check_kernels("cpu"))
    assert set(launched) == {"_weighted_sum_kernel", "_sum_kernel"}


@pytest.mark.gpu
def test_the_kernels_pass_on_this_gpu(monkeypatch):
    monkeypatch.setattr(contact, "_wrong", {})
    with backend_override("triton"):
        check_kernels("cuda")
    assert list(contact._wrong.values()) == [[]]
