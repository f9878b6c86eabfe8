import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import dpadv
from dpadv import internals
from dpadv_kernels.registry import can_read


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


def test_gradient_hooks_are_counted():
    weight = torch.ones(1, requires_grad=True)
    assert internals.count_gradient_hooks(weight) == 0
    weight.register_hook(print)
    weight.register_post_accumulate_grad_hook(print)
    assert internals.count_gradient_hooks(weight) == 2


def test_a_dispatch_mode_sees_each_op_and_what_it_writes():
    class Writes(internals.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            written.append([*map(id, internals.pytree.tree_leaves(internals.written_arguments(op, args, kwargs)))])
            return op(*args, **kwargs)

    x, y, written = torch.ones(2), torch.ones(2), []
    with Writes():
        x.sin()
        torch.mul(x, x, out=y)
        internals.add_each([x], [y])
        internals.zero_each([y])
    assert written == [[], [id(y)], [id(x)], [id(y)]] and (x.tolist(), y.tolist()) == ([2, 2], [0, 0])


def test_a_callback_runs_when_the_backward_pass_has_ended():
    x, seen = torch.ones((), requires_grad=True), []
    out = 2 * x
    out.register_hook(lambda _: internals.after_backward(lambda: seen.append(x.grad.item())))
    out.backward()
    assert seen == [2]


def test_a_function_without_dispatch_is_not_handed_to_a_mode():
    class Names(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **kwargs or {})

    grad = torch.autograd.grad
    for function, expected in ((grad, True), (internals.without_dispatch(grad), False)):
        x, seen = torch.ones((), requires_grad=True), []
        with Names():
            assert function(2 * x, x) == (2,)
        assert ("grad" in seen) == expected


def test_the_global_generators_are_the_ones_that_seeding_reaches():
    def draws(python, numpy):
        random.seed(0)
        np.random.seed(0)
        return python.random(), numpy.random()

    assert draws(*internals.GLOBAL_GENERATORS) == draws(random, np.random)


@pytest.mark.null_gpu
def test_allocation_to_a_pool_can_be_stopped_twice():
    device, pool = torch.device("cuda", 0), torch.cuda.MemPool()
    torch._C._cuda_beginAllocateCurrentThreadToPool(0, pool.id)
    inside = torch.empty(2**25, device=device)
    for _ in range(2):
        internals.stop_allocating_to_pool(device, pool.id)
    outside = torch.empty(2**25, device=device)
    assert [segment["address"] for segment in pool.snapshot()] == [inside.data_ptr()] != [outside.data_ptr()]
    torch._C._cuda_releasePool(0, pool.id)


@pytest.mark.parametrize("name", dpadv.__all__)
def test_every_public_name_loads(name):
    assert callable(getattr(dpadv, name))


def test_the_library_loads_no_plotting_data_or_accounting_package():
    heavy = "matplotlib sklearn torchvision dp_accounting scipy"
    script = f"import sys; from dpadv import PrivacyEngine, PGD; print(set({heavy!r}.split()) & set(sys.modules))"
    script = f"import sys; sys.path[:0] = {sys.path!r}; {script}"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_function_modes_can_be_read_and_replaced():
    with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode() as inner:
        outer, top = internals.function_modes()
        assert isinstance(outer, internals.DefaultDeviceMode) and top is inner
        internals.set_function_modes([])
        assert not internals.function_modes()
        internals.set_function_modes([outer, top])


def test_no_torch_functions_hides_ops_from_a_mode():
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *args, **kwargs):
            raise KeyError

    with Refusing(), internals.no_torch_functions():
        assert torch.ones(2).sum() == 2


def test_unwrapped_finds_the_tensor_under_a_transform():
    x, found = torch.rand(2, 3), []
    torch.vmap(lambda row: found.append(internals.unwrapped(row)) or row, in_dims=1)(x)
    torch.func.grad(lambda whole: found.append(internals.unwrapped(whole)) or whole.sum())(x)
    assert [(tensor is x, dims) for tensor, dims in found] == [(True, [1]), (True, [None])]
    assert internals.share_storage(x, x[1]) and not internals.share_storage(x, x.clone())


def test_a_custom_forward_is_told_from_no_grad():
    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + internals.in_custom_forward()

    assert Noting.apply(torch.zeros((), requires_grad=True)) == 1
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not internals.in_custom_forward()


def test_the_compiler_is_known_to_be_at_work():
    seen = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: seen.append(internals.compiler_is_inspecting()) or graph)(
        torch.ones(1)
    )
    assert seen == [True] and not internals.compiler_is_inspecting()


def test_a_tensors_gradient_hooks_are_listed():
    x = torch.ones(1, requires_grad=True)
    assert internals.gradient_hooks(x) == []
    x.register_hook(print)
    assert internals.gradient_hooks(x) == [print]


def test_a_dispatch_mode_is_known_to_be_recording():
    class Passing(internals.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    with Passing():
        assert not can_read(torch.ones(1))
    assert can_read(torch.ones(1))
