"""A kernel that feeds chosen words to the device's Box-Muller transform."""

import triton
import triton.language as tl

from dpadv_kernels.noise_triton import HALF, box_muller_device


@triton.jit
def transform_kernel(out, words):
    i = tl.arange(0, HALF)
    words += i % 128 * 16 + i // 128
    high, low, angle = tl.load(words), tl.load(words + HALF), tl.load(words + 2 * HALF)
    cosines, sines = box_muller_device(high, low, angle)
    tl.store(out + i, cosines)
    tl.store(out + HALF + i, sines)
