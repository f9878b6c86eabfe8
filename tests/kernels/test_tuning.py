"""Tuning changes no result, whatever the tuner launches and whichever config it picks."""

import itertools
from unittest import mock

import pytest
import torch

import dpadv_kernels as kernels
from tests.kernels.cases import BF16, Case, assert_near, exact_gradients
from tests.kernels.harness import MOST_CONFIGS, backend_override, config_number, interpreter

tuning = pytest.importorskip("dpadv_kernels.tuning_triton")

PAIRS = {"fp32": Case((2, 40, 70), 48), "bf16": Case((2, 64, 144), 80, dtypes=BF16), "folded": Case((5, 2, 70), 48)}
every_pair = pytest.mark.parametrize("case", PAIRS.values(), ids=PAIRS)


@pytest.fixture
def eager_tuner(monkeypatch):
    """A tuner that takes on every launch, runs each config twice, and prefers the last."""
    clock = itertools.count(0, -1)

    def twice(launch, quantiles):
        launch()
        launch()
        return [next(clock)] * len(quantiles)

    for name, value in {"_milliseconds": twice, "_can_time": bool, "_FLOPS_WORTH_TUNING": 0, "_chosen": {}}.items():
        monkeypatch.setattr(tuning, name, value)


def every_op(a, g):
    out = torch.ones(g.shape[2], a.shape[2])
    kernels.outer_weighted_sum(a, g, torch.full((len(a),), 0.3), out)
    return [out, kernels.outer_products(a, g), kernels.direct_sq_norms(a, g), kernels.gram_sq_norms(a, g)]


@every_pair
def test_a_tuner_leaves_no_trace_and_runs_once_for_all_batch_sizes(case, eager_tuner):
    a, g, _ = case.make()
    with interpreter() as launched:
        with config_number(MOST_CONFIGS) as offered:
            expected = every_op(a, g)
        plain = len(launched)
        tuned = every_op(a, g)
        assert len(launched) == 2 * plain + sum(2 * len(configs) + 1 for configs in offered)
        launched.clear()
        every_op(a[:1], g[:1])
        assert len(launched) == plain
    torch.testing.assert_close(tuned, expected, rtol=0, atol=0)
    assert_near(tuned[0], 1 + 0.3 * exact_gradients(a, g, None).sum(0))


def test_deterministic_mode_neither_tunes_nor_uses_what_was_tuned(eager_tuner):
    from dpadv_kernels import direct_triton

    a, g, _ = PAIRS["fp32"].make()
    kernel = direct_triton._direct_kernel

    def tile_widths(deterministic):
        with (
            mock.patch("torch.are_deterministic_algorithms_enabled", return_value=deterministic),
            mock.patch.object(kernel, "run") as run,
        ):
            kernels.outer_products(a, g)
        return [call.kwargs["BLOCK_P"] for call in run.call_args_list]

    with backend_override("triton"):
        assert tile_widths(deterministic=True) == [64]
        assert tile_widths(deterministic=False)[-1] == 32
        assert tile_widths(deterministic=True) == [64]


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "tf32"), [("fp32", False), ("fp32", True), ("bf16", False)])
def test_norm_and_sum_compute_the_same_tiles_under_any_two_configs(name, tf32, place):
    a, g, _ = PAIRS[name].make(place)
    tiles, norms = [], []
    with interpreter() if place == "cpu" else backend_override("triton"):
        for index in range(MOST_CONFIGS):
            out = torch.zeros(g.shape[2], a.shape[2], device=place)
            with config_number(index):
                kernels.outer_weighted_sum(a, g, torch.tensor([1.0, 0.0], device=place), out, tf32=tf32)
                tiles += [out, kernels.outer_products(a, g, tf32=tf32)[0]]
                norms += [op(a, g, tf32=tf32)[0] for op in (kernels.direct_sq_norms, kernels.gram_sq_norms)]
    assert all(torch.equal(tile, tiles[0]) for tile in tiles)
    assert all(1 <= norm / tiles[0].double().square().sum() < 1.001 for norm in norms)
