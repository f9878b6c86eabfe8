import struct

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from dpadv_kernels import keystream, stream_state, uniform

KEY = bytes(range(32))
# RFC 8439: test vector 1 of appendix A.1, and the block of section 2.3.2.
ZERO_KEY_BLOCK = bytes.fromhex(
    "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
    "da41597c5157488d7724e03fb8d84a376a43b8f41518a11cc387b669b2ee6586"
)
COUNTING_KEY_BLOCK = bytes.fromhex(
    "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
    "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e"
)


def as_uniform(stream):
    return ((np.frombuffer(stream, "<u4") >> 8) / 2**24).tolist()


def test_keystream_matches_the_rfc():
    assert keystream(bytes(32), 64) == ZERO_KEY_BLOCK
    assert keystream(bytes(32), 5) == ZERO_KEY_BLOCK[:5]


def test_uniform_matches_the_rfc(device):
    assert uniform((16,), stream_state(bytes(32), device)).tolist() == as_uniform(ZERO_KEY_BLOCK)
    state = stream_state(KEY, device)
    state[8:] = torch.tensor([1 + (0x09000000 << 32), 0x4A000000, 0])
    assert uniform((16,), state).tolist() == as_uniform(COUNTING_KEY_BLOCK)


def test_draws_continue_the_stream_at_the_next_block(device):
    key = bytes(range(200, 232))
    state, stream = stream_state(key, device), as_uniform(keystream(key, 4 * 2200))
    assert uniform((3, 701), state).flatten().tolist() == stream[:2103]
    assert uniform((0, 2), state).shape == (0, 2)
    assert uniform((), state).item() == stream[2112]


def test_the_counter_carries_past_32_bits(device):
    state = stream_state(KEY, device)
    state[8] = 2**32 - 1
    ciphers = [Cipher(algorithms.ChaCha20(KEY, struct.pack("<QQ", n, 0)), None) for n in (2**32 - 1, 2**32)]
    assert uniform((32,), state).tolist() == as_uniform(b"".join(c.encryptor().update(bytes(64)) for c in ciphers))


def test_bad_keys_and_states_are_refused():
    with pytest.raises(ValueError, match="32 bytes"):
        stream_state(b"short", "cpu")
    with pytest.raises(ValueError, match="stream_state"):
        uniform((1,), torch.zeros(11))
