import pytest
import torch

from dpadv_kernels import SGD, Adam, add_noise, noisy_step, normal, stream_state

KEY = bytes(range(32))
ADAM = {"betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {}),
    "sgd-decay": (torch.optim.SGD, {"weight_decay": 0.1, "maximize": True}),
    "sgd-dampened": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "sgd-nesterov": (torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
    "adam": (torch.optim.Adam, ADAM),
    "adamw": (torch.optim.AdamW, {**ADAM, "maximize": True}),
}


def check_against_torch(name, params, scalar=lambda x: x, like=torch.randn_like):
    kind, options = OPTIMIZERS[name]
    twins = [param.detach().clone() for param in params]
    optimizer = kind(twins, lr=1.0, **options)
    if kind is torch.optim.SGD:
        slots = [[torch.full_like(p, torch.nan) for p in params]] if "momentum" in options else []
    else:
        slots = [[torch.zeros_like(p) for p in params] for _ in range(2)]
    state, twin_state = (stream_state(KEY, params[0].device) for _ in range(2))
    for step, lr in enumerate((0.1, 0.03), 1):
        sums = [like(param) for param in params]
        for twin, total in zip(twins, sums, strict=True):
            twin.grad = total.clone()
        add_noise([twin.grad for twin in twins], twin_state, 0.5, 0.25)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        if kind is torch.optim.SGD:
            rule = SGD(scalar(lr), **options, first_step=step == 1)
        else:
            rule = Adam(scalar(lr), **options, decoupled=kind is torch.optim.AdamW, step=scalar(step))
        versions = [param._version for param in params]

        noisy_step(params, sums, state, 0.5, 0.25, rule, slots)

        torch.testing.assert_close(params, twins, rtol=1e-5, atol=2e-6)
        torch.testing.assert_close(sums, [twin.grad for twin in twins], rtol=1e-6, atol=1e-6)
        assert all(param._version > old for param, old in zip(params, versions, strict=True))
        assert torch.equal(state, twin_state)
    for slot, key in zip(slots, ["momentum_buffer"] if len(slots) < 2 else ["exp_avg", "exp_avg_sq"], strict=False):
        torch.testing.assert_close(slot, [optimizer.state[twin][key] for twin in twins], rtol=1e-5, atol=1e-6)


def weight(device, channels):
    return torch.randn(7, channels, 3, 3, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_equal_torch_optim(name, device):
    check_against_torch(name, [torch.randn(0, device=device), torch.randn(3, 7, device=device)])


def test_several_tensors_tiles_and_layouts(device):
    check_against_torch("adamw", [weight(device, 67), torch.randn((), device=device)])


@pytest.mark.parametrize("name", ["sgd-nesterov", "adamw"])
def test_rate_and_step_may_be_tensors(name, device):
    check_against_torch(name, [torch.randn(5, device=device)], scalar=lambda x: torch.tensor(x, device=device))


def test_a_sum_laid_out_unlike_its_parameter(device):
    check_against_torch("adam", [weight(device, 2)], like=lambda param: torch.randn(param.shape, device=device))


def test_float64_parameters(device):
    check_against_torch("adamw", [torch.randn(5, dtype=torch.float64, device=device)])


def test_bf16_parameters_take_an_fp32_sum(device):
    param, total = torch.ones(5, dtype=torch.bfloat16, device=device), torch.full((5,), 2.0, device=device)
    noisy_step([param], [total], stream_state(KEY, device), 0.0, 0.5, SGD(0.25), [])
    assert param.tolist() == [0.75] * 5


def test_missing_slots_and_unequal_shapes_are_refused_before_any_change():
    param, total, state = torch.ones(3), torch.ones(4), stream_state(KEY, "cpu")
    with pytest.raises(ValueError, match="lists of slots"):
        noisy_step([param], [param], state, 1.0, 1.0, Adam(0.1), [])
    with pytest.raises(ValueError, match="one shape"):
        noisy_step([param], [total], state, 1.0, 1.0, SGD(0.1), [])
    assert (param == 1).all() and (total == 1).all()


@pytest.mark.gpu
def test_a_replayed_graph_draws_fresh_noise_and_reads_the_rate():
    param, total = torch.zeros(2, 5000, device="cuda")
    state, lr = stream_state(KEY, "cuda"), torch.zeros((), device="cuda")
    noisy_step([param], [total], state, 1.0, 1.0, SGD(lr), [])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        noisy_step([param], [total.zero_()], state, 1.0, 1.0, SGD(lr), [])
    twin_state, expected = state.clone(), param.clone()
    for rate in (0.5, 2.0):
        lr.fill_(rate)
        graph.replay()
        expected -= rate * normal((5000,), twin_state)
    torch.testing.assert_close(param, expected)
