import pytest

from dpadv.cli.budget import budget
from dpadv.privacy.accounting import calibrate_noise, compute_epsilon


@pytest.mark.parametrize("target", [0.3, 1, 2.5, 8])
def test_the_printed_noise_and_epsilon_are_rounded_up(capsys, target):
    run = {"delta": 1e-14, "sample_rate": 0.01, "steps": 5000}
    budget(epsilon=target, **run)
    printed = {key: float(value) for key, value in map(str.split, capsys.readouterr().out.splitlines())}
    assert printed["noise_multiplier"] >= calibrate_noise(epsilon=target, **run)
    assert compute_epsilon(noise_multiplier=printed["noise_multiplier"], **run) <= printed["epsilon"] <= target


def test_the_default_delta_stays_below_one_over_the_records(capsys):
    budget(noise_multiplier=1.0, records=10**6, batch_size=1000, epochs=1)
    printed = capsys.readouterr()
    assert "delta             5e-07" in printed.out and not printed.err
