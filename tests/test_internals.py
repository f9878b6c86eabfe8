import subprocess
import sys

import numpy as np
import pytest
import torch

import dpadv
from dpadv import internals


def test_stepping_out_of_vmap_gives_the_whole_batch():
    def double(row):
        assert internals.is_batched(row)
        level = internals.vmap_level()
        rows = internals.unbatch(row, level)
        with internals.outside_vmap():
            assert internals.vmap_level() is None
            assert rows.shape == (3, 2)
            rows = 2 * rows
        return internals.rebatch(rows, level)

    x = torch.randn(2, 3)
    assert torch.equal(torch.func.vmap(double, in_dims=1)(x), 2 * x.T)


def test_will_execute_tells_which_gradients_are_wanted():
    x, weight = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    anchor, seen = weight.clone(), []
    out = x + anchor
    out.register_hook(lambda _: seen.append(internals.will_execute(anchor.grad_fn)))
    torch.autograd.grad(out, x)
    out.backward()
    assert seen == [False, True]


def test_the_generator_state_is_a_whole_mersenne_state():
    words = np.random.default_rng(0).integers(2**32, size=internals.MERSENNE_WORDS, dtype=np.uint32)
    reference = np.random.MT19937()
    reference.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    generator = torch.Generator().set_state(internals.mersenne_state(words))
    assert torch.randint(2**16, (700,), generator=generator).tolist() == (reference.random_raw(700) % 2**16).tolist()


def test_hooks_versions_and_registries_are_seen():
    assert internals.saved_tensor_hooks() is None
    with torch.autograd.graph.save_on_cpu():
        assert internals.saved_tensor_hooks() is not None
    layer = torch.nn.BatchNorm1d(2)
    optimizer = torch.optim.SGD(layer.parameters())
    assert not internals.has_forward_hooks(layer) and not internals.has_step_hooks(optimizer)
    layer.register_forward_hook(print)
    optimizer.register_step_pre_hook(print)
    assert internals.has_forward_hooks(layer) and internals.has_step_hooks(optimizer)
    assert internals.own_parameters(layer)["weight"] is layer.weight
    mean = internals.own_buffers(layer)["running_mean"]
    before = internals.version(mean)
    assert internals.view_base(mean[:1].add_(1)) is layer.running_mean
    assert internals.version(mean) == before + 1


@pytest.mark.parametrize("name", dpadv.__all__)
def test_every_public_name_loads(name):
    assert callable(getattr(dpadv, name))


def test_the_library_loads_no_plotting_data_or_accounting_package():
    heavy = "matplotlib sklearn torchvision dp_accounting scipy"
    script = f"import sys; from dpadv import PrivacyEngine, PGD; print(set({heavy!r}.split()) & set(sys.modules))"
    script = f"import sys; sys.path[:0] = {sys.path!r}; {script}"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
