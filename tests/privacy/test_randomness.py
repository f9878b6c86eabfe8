import copy
import pickle
import random

import numpy as np
import pytest
import torch
from scipy import stats

from dpadv.privacy.randomness import Secrets, secret_rng, subkey
from dpadv.privacy.sampling import poisson_sample, secret_permutation


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


def test_unseeded_keys_never_repeat():
    secrets = Secrets()
    assert len({source.key("noise", 0) for source in (secrets, secrets, copy.deepcopy(secrets), Secrets())}) == 4


def test_seeded_keys_depend_on_everything():
    assert Secrets(1, "a").key("noise", 2) == Secrets(1, "a").key("noise", 2)
    sources = [Secrets(1, "a"), Secrets(2, "a"), Secrets(1, "b"), Secrets(1, "a", ""), Secrets(1, "", "a")]
    uses = [("noise", 12), ("noise", 1, 2), ("sample", 12)]
    assert len({source.key(*use) for source in sources for use in uses}) == 15


def test_a_copy_or_pickle_drops_the_seed():
    assert pickle.dumps(Secrets(1)) == pickle.dumps(Secrets(2))
    assert not copy.deepcopy(Secrets(1)).seeded


def test_secret_rng_keys_all_three_generators_and_restores_them():
    results = []
    for key in (b"a" * 32, b"a" * 32, b"b" * 32):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        with secret_rng(key):
            results.append((draws(), None))
        results[-1] = results[-1][0], draws()
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    assert {after for _, after in results} == {draws()}
    assert results[0][0] == results[1][0]
    assert all(a != b for a, b in zip(results[0][0], results[2][0], strict=True))


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.99])
def test_poisson_samples_hold_each_record_independently(rate):
    records, trials = 40, 3000
    member = np.zeros((trials, records))
    for trial in range(trials):
        indices = poisson_sample(subkey(b"k" * 32, "trial", trial), records, rate)
        assert indices.tolist() == sorted(set(indices.tolist()))
        member[trial, indices.numpy()] = 1
    z = (member.mean(0) - rate) / np.sqrt(rate * (1 - rate) / trials)
    assert stats.chi2.sf((z**2).sum(), records) > 1e-3
    assert member.sum(1).var() == pytest.approx(records * rate * (1 - rate), rel=0.12)


def test_a_large_sample_has_no_cap_on_its_size():
    sizes = [len(poisson_sample(subkey(b"k" * 32, "trial", trial), 10**6, 2e-4)) for trial in range(3000)]
    assert max(sizes) > 1.1 * 200 + 16
    assert np.mean(sizes) == pytest.approx(200, abs=1)
    assert poisson_sample(b"k" * 32, 5, 1.0).tolist() == [0, 1, 2, 3, 4]


def test_permutation():
    order = secret_permutation(b"k" * 32, 50).tolist()
    assert order != sorted(order) == list(range(50))
