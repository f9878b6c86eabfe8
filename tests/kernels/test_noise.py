import struct

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy import stats

from dpadv_kernels import add_noise, normal, stream_state
from dpadv_kernels.backend import uses_triton
from dpadv_kernels.noise import HALF, TILE, box_muller
from tests.kernels.cases import lay_out

KEY = bytes(range(100, 132))


def exact_box_muller(words):
    high, low, angle = words.astype(np.float64).reshape(-1, 128, 16).swapaxes(1, 2).reshape(3, -1, 1, HALF)
    radius = np.sqrt(-2 * np.log((high * 2**32 + low + 0.5) / 2**64))
    turn = 2 * np.pi * angle / 2**32
    return torch.from_numpy(np.concatenate([radius * np.cos(turn), radius * np.sin(turn)], 1).ravel())


def exact_noise(tiles):
    ciphers = [Cipher(algorithms.ChaCha20(KEY, struct.pack("<QQ", 0, lane)), None) for lane in range(3)]
    return exact_box_muller(
        np.stack([np.frombuffer(c.encryptor().update(bytes(4 * HALF * tiles)), "<u4") for c in ciphers])
    )


def assert_same_noise(actual, exact):
    # A radius r comes from an fp32 number near exp(-r²/2), so it errs by about 2⁻²⁴ / r.
    error = (actual.cpu() - exact).abs()
    assert (error <= 4e-6 + 2.0**-23 / exact.abs().clamp(min=3e-4)).all()


def test_normal_is_box_muller_on_three_lanes_and_moves_on(device):
    state, exact = stream_state(KEY, device), exact_noise(3)
    assert_same_noise(normal((3, 1501), state).flatten(), exact[:4503])
    assert normal((0,), state).shape == (0,)
    assert_same_noise(normal((7,), state), exact[2 * TILE :][:7])


def test_each_tensor_takes_its_own_tiles_in_memory_order(device):
    sums = [
        torch.randn((), device=device),
        torch.randn(0, device=device),
        torch.randn(TILE + 1, device=device),
        torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last),
        lay_out(torch.randn(9, device=device), "gaps"),
    ]
    before = [total.cpu().double() for total in sums]
    add_noise(sums, stream_state(KEY, device), 2.0, 0.25)
    noise = [(total.cpu() / 0.25 - old) / 2 for total, old in zip(sums, before, strict=True)]
    noise[3] = noise[3].permute(0, 2, 3, 1)
    exact = exact_noise(5)
    for drawn, tile in zip(noise, (0, 1, 1, 3, 4), strict=True):
        assert_same_noise(drawn.flatten(), exact[tile * TILE :][: drawn.numel()])


def test_the_host_supplies_more_tiles_than_it_holds_at_once():
    sums = [torch.zeros(size, dtype=torch.float64) for size in (5, 40 * TILE + 3, 30 * TILE)]
    add_noise(sums, stream_state(KEY, "cpu"), 1.0, 1.0)
    exact = exact_noise(72)
    for total, tile in zip(sums, (0, 1, 42), strict=True):
        assert_same_noise(total, exact[tile * TILE :][: len(total)])


def test_extreme_words_reach_past_nine_sigma_and_stay_finite(device):
    edges = [0, 1, 2**8, 2**29 - 1, 2**29, 2**30, 2**31 - 1, 2**31, 3 * 2**30, 7 * 2**29, 2**32 - 1]
    words = np.ascontiguousarray(
        np.resize(np.array(np.meshgrid(edges, edges, edges), np.uint32).reshape(3, -1).T, (HALF, 3)).T
    )
    noise = torch.empty(TILE, device=device)
    if uses_triton(noise):
        from tests.kernels.box_muller_triton import transform_kernel

        transform_kernel[(1,)](noise, torch.from_numpy(words).to(device))
    else:
        noise = box_muller(words)
    assert noise.max() > 9.4 and noise.min() < -9.4
    assert_same_noise(noise, exact_box_muller(words))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_distribution_tails_and_independence(place):
    z = normal((1000, 2, HALF), stream_state(KEY, place)).cpu().double().numpy()
    flat, error = z.ravel(), z.size**-0.5
    assert stats.kstest(flat[::7], "norm").pvalue > 1e-3
    assert abs(flat.mean()) < 4 * error
    assert abs(flat.var() - 1) < 4 * 2**0.5 * error
    for sigmas in (2, 3, 4, 4.5):
        for side in (flat, -flat):
            assert stats.binomtest(int((side > sigmas).sum()), z.size, stats.norm.sf(sigmas)).pvalue > 1e-3
    for x, y in ((z[:, 0], z[:, 1]), (z[1:], z[:-1]), (flat[1:], flat[:-1])):
        assert abs((x * y).mean()) < 4 * x.size**-0.5
        assert abs(((x**2 - 1) * (y**2 - 1)).mean()) < 8 * x.size**-0.5


def test_torch_s_generator_is_neither_read_nor_moved():
    before = torch.get_rng_state()
    first, second = (normal((8,), stream_state(key, "cpu")) for key in (KEY, bytes(32)))
    assert torch.equal(torch.get_rng_state(), before)
    assert (first != second).all()
