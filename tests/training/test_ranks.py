"""Two real processes on gloo."""

import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist

from dpadv.training import algorithm
from dpadv.training.checkpoint import load_checkpoint
from tests.training.helpers import (
    SEED,
    before_each_batch,
    crash_after,
    fit,
    flat,
    noise_multiplier,
    released,
    run_children,
    spy,
    steady_model,
    tiny_data,
    tiny_model,
    tiny_recipe,
)
from tests.training.test_algorithm import noise_of


def as_rank(rank, folder, work, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    torch.save(work(*arguments), folder / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture
def on_two_ranks(tmp_path_factory):
    def run(work, *arguments):
        folder = tmp_path_factory.mktemp("ranks")
        assert run_children(*[(as_rank, rank, folder, work, arguments) for rank in range(2)]) == [0, 0]
        return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]

    return run


def noiseless(strategy, batch_size=8, **options):
    with noise_multiplier(0.0), spy(dist, "all_reduce") as reductions:
        model, figures = fit(
            tiny_recipe(strategy=strategy, batch_size=batch_size), model=steady_model(), seed=SEED, **options
        )
    return flat(model), figures["test_accuracy"], figures["steps"], len(reductions)


@pytest.mark.parametrize(("strategy", "batch_size"), [("dp", 8), ("dp", 1), ("none", 8), ("none", 1)])
def test_two_ranks_equal_one_with_noise_off_even_when_shares_are_empty(on_two_ranks, strategy, batch_size):
    weights, accuracy, steps, _ = noiseless(strategy, batch_size)
    first, second = on_two_ranks(noiseless, strategy, batch_size)
    assert torch.equal(first[0], second[0]) and first[1:] == second[1:] == (accuracy, steps, steps)
    torch.testing.assert_close(first[0], weights, atol=1e-4, rtol=0)


def wrapped_in_ddp(strategy):
    with noise_multiplier(0.0):
        wrapped = torch.nn.parallel.DistributedDataParallel(steady_model())
        return flat(fit(tiny_recipe(strategy=strategy), model=wrapped, seed=SEED).model)


@pytest.mark.parametrize("strategy", ["dp", "none"])
def test_a_ddp_wrapper_changes_nothing(on_two_ranks, strategy):
    torch.testing.assert_close(on_two_ranks(wrapped_in_ddp, strategy)[1], noiseless(strategy)[0])


def test_the_noise_is_added_once_in_total(on_two_ranks):
    first, second = on_two_ranks(noise_of)
    assert torch.equal(first, second) and first.std() == pytest.approx(1, abs=0.05)


def unseeded_with_other_starting_weights():
    torch.manual_seed(dist.get_rank())
    with noise_multiplier(1.0), spy(algorithm, "poisson_sample") as samples, spy(algorithm, "secret_rng") as keyed:
        model, _ = fit(tiny_recipe(batch_size=20), model=tiny_model(), physical_batch=4)
    return flat(model), [sample.tolist() for _, sample in samples], [args[0].hex() for args, _ in keyed]


def test_ranks_share_the_weights_and_the_sample_but_no_mask(on_two_ranks):
    first, second = on_two_ranks(unseeded_with_other_starting_weights)
    assert torch.equal(first[0], second[0]) and first[1] == second[1]
    assert first[2] and second[2] and not set(first[2]) & set(second[2])


def stop_one_rank(folder):
    before_each_batch(lambda batch: batch.place[:2] == (2, 1) and signal.raise_signal(signal.SIGINT)).start()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        noiseless("dp", out=folder)


def test_a_signal_to_one_rank_stops_both_and_one_process_resumes(on_two_ranks, tmp_path):
    on_two_ranks(stop_one_rank, tmp_path)
    assert load_checkpoint(tmp_path / "confidential/checkpoint.safetensors").steps_done == 3
    torch.testing.assert_close(noiseless("dp", out=tmp_path, resume=True)[0], noiseless("dp")[0])


def resume(folder):
    noiseless("dp", out=folder, resume=True)


def test_two_ranks_resume_what_one_process_began(on_two_ranks, tmp_path):
    with crash_after(2):
        noiseless("dp", out=tmp_path / "broken", checkpoint_seconds=0)
    on_two_ranks(resume, tmp_path / "broken")
    noiseless("dp", out=tmp_path / "unbroken")
    torch.testing.assert_close(released(tmp_path / "broken"), released(tmp_path / "unbroken"))


def refused(folder):
    errors = []
    for options in ({"out": folder}, {"data": tiny_data(seed=dist.get_rank())}):
        with pytest.raises(ValueError) as error:
            fit(**options)
        errors.append(str(error.value))
    return errors


def test_a_refusal_reaches_every_rank(on_two_ranks, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    for taken, differing in on_two_ranks(refused, tmp_path):
        assert "already holds a run" in taken and "the ranks differ" in differing
