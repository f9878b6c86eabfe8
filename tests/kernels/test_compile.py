"""Launches at the shapes of real models compile for A100 and H100, with no GPU at hand."""

import os
import re
from functools import partial

import pytest
import torch

import dpadv_kernels as kernels
from dpadv_kernels import SGD, Adam, Window
from tests.kernels.cases import BF16, FP16, Case, square
from tests.kernels.harness import MOST_CONFIGS, compiler, config_number

SHARED_BYTES = 99 * 1024  # The least that any card from Ampere on gives one program.
MATRIX_KERNELS = {"_direct_kernel", "_gram_kernel", "_sum_kernel"}
both_cards = pytest.mark.parametrize("capability", [80, 90])


def summed(a, g, window, tf32=False):
    out = torch.zeros(kernels.pairs.make_pair(a, g, window).weight_shape)
    kernels.outer_weighted_sum(a, g, torch.ones(len(a)), out, window, tf32=tf32)


gram, direct, products = kernels.gram_sq_norms, kernels.direct_sq_norms, kernels.outer_products
LAYERS = {
    "first-conv": (Case((8, 1, 3, 32, 32), 20, square(5, 2)), [products]),
    "second-conv-bf16": (Case((8, 1, 20, 16, 16), 50, square(5, 2), dtypes=BF16), [products]),
    "wide-conv-bf16": (Case((8, 2, 128, 16, 16), 128, square(3, 1), dtypes=BF16), [direct, summed]),
    "late-conv": (Case((8, 1, 256, 8, 8), 256, square(3, 1)), [gram, summed]),
    "late-conv-tf32": (Case((8, 1, 256, 8, 8), 256, square(3, 1)), [partial(op, tf32=True) for op in (gram, summed)]),
    "planar-conv1d-fp16": (Case((8, 1, 80, 300), 128, Window((3,), (2,), (1,), (1,)), "contiguous", FP16), [products]),
    "odd-vocabulary-bf16": (Case((2, 64, 768), 5027, dtypes=BF16), [summed]),
    "vit-bf16": (Case((2, 197, 192), 576, dtypes=BF16), [summed]),
    "mlp": (Case((8, 1, 784), 500), [gram, summed]),
    "mlp-bf16": (Case((8, 1, 784), 512, dtypes=BF16), [summed]),
    "transformer-bf16": (Case((8, 128, 768), 3072, dtypes=BF16), [gram, summed]),
}


def check(binaries, capability):
    assert binaries
    for binary in binaries:
        assert binary.stack_bytes == 0, f"{binary.name} spills"
        assert binary.shared_bytes <= SHARED_BYTES, binary.name
        assert "atom." not in binary.ptx, f"{binary.name} would not repeat exactly"
        if binary.name in MATRIX_KERNELS:
            assert {80: " HMMA.", 90: " HGMMA."}[capability] in binary.sass(), binary.name


@both_cards
@pytest.mark.parametrize(("case", "ops"), LAYERS.values(), ids=LAYERS)
def test_layers(case, ops, capability):
    pair = case.make(fill=torch.zeros)
    with compiler(capability) as binaries:
        for op in ops:
            op(*pair)
    assert MATRIX_KERNELS & {binary.name for binary in binaries}
    check(binaries, capability)


# Every config of every layer takes minutes to compile. Set DPADV_TEST_EVERY_CONFIG=1 after changing a kernel.
@both_cards
@pytest.mark.parametrize("name", LAYERS if os.environ.get("DPADV_TEST_EVERY_CONFIG") else ["transformer-bf16"])
def test_the_other_configs_fit_and_multiply_with_the_same_instruction(name, capability):
    case, ops = LAYERS[name]
    pair = case.make(fill=torch.zeros)
    with compiler(capability) as binaries:
        for index in range(MOST_CONFIGS):
            with config_number(index) as offered:
                for op in ops:
                    op(*pair)
            assert all(len(configs) <= MOST_CONFIGS for configs in offered)
    check({binary.hash: binary for binary in binaries}.values(), capability)
    # Only the instruction's width may differ, which leaves the order of each entry's sum alone.
    products = "".join(binary.ptx for binary in binaries if binary.name in ("_direct_kernel", "_sum_kernel"))
    assert len(set(re.findall(r"(\w*mma)\.\S*\.m(\d+)n\d+k(\d+)\.(\S+)", products))) == 1


@both_cards
def test_dense_forms_and_factors(capability):
    with compiler(capability) as binaries:
        for grads in ([torch.zeros(2, 50)] * 3, [torch.zeros(2, 200_000, dtype=torch.bfloat16)] * 3):
            sq_norms = kernels.dense_sq_norms(grads)
            kernels.dense_weighted_sum(grads, sq_norms, [torch.zeros(grad.shape[1:]) for grad in grads])
        kernels.clip_factors(sq_norms, 1.0)
        kernels.clip_factors(sq_norms, torch.ones(3, 1), 0.01)
    check(binaries, capability)
    readers = [binary for binary in binaries if binary.name in ("_chunk_squares_kernel", "_weighted_sum_kernel")]
    assert len(readers) == 4
    assert all(re.search(r"ld\.global\.v4\.b32", binary.ptx) for binary in readers), "loads are under 16 bytes"


@both_cards
def test_noise_and_steps_compile_once_whatever_the_schedule(capability):
    state, tensors = kernels.stream_state(bytes(32), "cpu"), [torch.zeros(5000)] * 2
    with compiler(capability) as binaries:
        kernels.uniform((5000,), state)
        kernels.add_noise(tensors, state, 1, 1)
        for step, lr in ((1, 1), (2, 0.5), (16, 0)):
            for rule in (SGD(lr), SGD(lr, 0.9, first_step=step == 1), Adam(lr, step=step), Adam(torch.tensor(lr))):
                kernels.noisy_step(tensors, tensors, state, step, 1 / step, rule, [tensors, tensors])
    binaries = {binary.hash: binary for binary in binaries}.values()
    assert len(binaries) == 6
    check(binaries, capability)


@both_cards
def test_projection(capability):
    with compiler(capability) as binaries:
        for norm, side, lower in (("linf", 32, 0), ("l2", 32, torch.zeros(3, 1, 1)), ("l2", 224, 0)):
            x = torch.zeros(2, 3, side, side)
            kernels.project_step(x, x, x, step_size=1, radius=torch.ones(()), norm=norm, lower=lower, upper=1)
    check(binaries, capability)
