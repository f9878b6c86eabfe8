"""A replayed step must equal an ordinary one. Without a GPU, a recording of its ops and launches stands in."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from dpadv.training import algorithm, graphs, trainer
from dpadv_kernels.backend import Kernel
from tests.kernels.harness import interpreter
from tests.training.helpers import SEED, fit, flat, noise_multiplier, steady_model, tiny_recipe

aten = torch.ops.aten
RECIPE = {"epochs": 3, "batch_size": 12, "training_attack": {"steps": 1, "ramp": 0.3}}


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same operations on the same memory, and none of the Python between them."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op not in (aten._local_scalar_dense.default, aten.nonzero.default), "a read on the host"
        result = op(*args, **kwargs or {})
        kept = [leaf.detach() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]

        def again():
            fresh = [leaf for leaf in tree_leaves(op(*args, **kwargs or {})) if isinstance(leaf, torch.Tensor)]
            for old, new in zip(kept, fresh, strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.calls.append(again)
        return result

    def warm_up(self, work):
        work()

    def capture(self, work):
        self.calls = calls = []
        launch = Kernel.launch

        def record(*args, **constants):
            calls.append(lambda: launch(*args, **constants))
            with _disable_current_modes():
                calls[-1]()

        with self, mock.patch.object(Kernel, "launch", record):
            work()

        @torch.no_grad()
        def replay():
            self.replays += 1
            for call in calls:
                call()

        return replay


def test_padding_wastes_little_and_leaves_few_shapes():
    assert all(rows <= graphs.padded_size(rows) <= max(rows + 7, rows * 17 / 16) for rows in range(1, 20_000))
    assert len({graphs.padded_size(rows) for rows in range(4096 - 4 * 64, 4096 + 4 * 64)}) <= 4


def trained(monkeypatch, recorder, sigma=0.0, **changes):
    sizes = iter([5, 8, 3, 7, 1, 6])
    monkeypatch.setattr(algorithm, "poisson_sample", lambda *_: torch.arange(size := next(sizes)) + size)
    monkeypatch.setattr(trainer, "graphs_for", lambda *_: recorder)
    with noise_multiplier(sigma):
        return flat(fit(tiny_recipe(**RECIPE | changes), model=steady_model(), seed=SEED).model)


@pytest.mark.parametrize("clipping", ["flat", "automatic"])
def test_padding_adds_nothing(monkeypatch, clipping):
    monkeypatch.setattr(graphs, "_WARM_UP", 99)
    padded, plain = (trained(monkeypatch, each, strategy="dp", clipping=clipping) for each in (Recording(), None))
    torch.testing.assert_close(padded, plain)


def test_seeded_runs_with_and_without_graphs_share_no_noise(monkeypatch):
    monkeypatch.setattr(graphs, "_WARM_UP", 99)
    padded, plain = (trained(monkeypatch, each, sigma=1e4, strategy="dp") for each in (Recording(), None))
    assert (padded - plain).norm() > plain.norm()  # at this σ the weights are all noise


def test_replays_follow_the_data_the_weights_and_the_keys(monkeypatch):
    recording, changes = Recording(), {"crop_padding": 1, "flip": True}
    monkeypatch.setattr(trainer.Evaluator, "accuracy", lambda *_: 0.0)
    with interpreter():
        replayed = trained(monkeypatch, recording, **changes)
        monkeypatch.setattr(graphs, "_WARM_UP", 99)
        assert torch.equal(replayed, trained(monkeypatch, Recording(), **changes))
    assert recording.replays == 2


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["tanh-cnn", "smooth-cnn", "mirrored-cnn", "wrn-16-4"])
def test_cuda_graphs_change_nothing(monkeypatch, model):
    def weights():
        recipe = tiny_recipe(**RECIPE | {"epochs": 12, "model": model, "flip": True, "multiplicity": 2})
        return flat(fit(recipe, seed=SEED, device="cuda").model)

    replayed = weights()
    monkeypatch.setattr(graphs, "_WARM_UP", 99)
    torch.testing.assert_close(replayed, weights())
