import pytest
import torch

from dpadv_kernels import dense_sq_norms, dense_weighted_sum
from tests.kernels.cases import assert_near, lay_out, on_torch
from tests.kernels.harness import backend_override


def awkward_gradients(batch, device):
    def draw(*shape):
        return torch.randn(batch, *shape, device=device)

    return [
        draw(),
        draw(0),
        draw(67),
        draw(3, 5).bfloat16(),
        lay_out(draw(4, 3, 2, 5), "channels_last"),
        lay_out(draw(2, 3, 2, 3), "reversed"),
        lay_out(draw(3, 7).half(), "gaps"),
        torch.randn(1, 6, device=device).expand(batch, 6),
        draw(1).expand(batch, 4),
        draw(40),
        draw(40).bfloat16(),
        draw(44)[:, 1:41],
    ]


def exact_sq_norms(grads):
    return torch.stack([grad.cpu().double().unsqueeze(-1).flatten(1).square().sum(1) for grad in grads])


@pytest.mark.parametrize("batch", [0, 1, 3])
def test_norms(batch, device):
    grads = [*awkward_gradients(batch, device), torch.randn(batch, 35_001, device=device)]
    sq_norms = dense_sq_norms(grads)
    assert sq_norms.dtype == torch.float32
    torch.testing.assert_close(sq_norms.cpu().double(), exact_sq_norms(grads), rtol=2e-6, atol=0)
    torch.testing.assert_close(sq_norms.cpu(), on_torch(dense_sq_norms, [x.cpu() for x in grads]), rtol=2e-6, atol=0)


def test_a_long_row_of_equal_values_loses_less_than_the_clipping_margin(device):
    grads = [torch.full((1, 300_000), value, device=device) for value in (0.1, 0.7, 1.3)]
    torch.testing.assert_close(dense_sq_norms(grads).cpu().double(), exact_sq_norms(grads), rtol=2.0**-18, atol=0)


def test_more_tensors_than_one_block_of_the_table(device):
    grads = [torch.full((1, 1), float(i), device=device) for i in range(131)]
    assert dense_sq_norms(grads).flatten().tolist() == [i * i for i in range(131)]


@pytest.mark.parametrize(("batch", "per_tensor", "wide"), [(0, False, False), (3, True, True), (67, False, False)])
def test_weighted_sum_skips_rows_with_factor_zero(batch, per_tensor, wide, device, monkeypatch):
    if wide:
        monkeypatch.setattr(pytest.importorskip("dpadv_kernels.dense_triton"), "ENOUGH_PROGRAMS", 0)
    grads = awkward_gradients(batch, device)
    factors = torch.rand((batch, len(grads)), device=device).T if per_tensor else torch.rand(batch, device=device)
    factors[..., 1::3] = 0
    out = [torch.randn(grad.shape[1:], device=device) for grad in grads]
    rows = factors.cpu().double().expand(len(grads), batch)
    exact = [t.cpu() + torch.tensordot(c, x.cpu().double(), 1) for t, c, x in zip(out, rows, grads, strict=True)]
    grads[2][1::3], grads[4][1::3] = torch.inf, torch.nan
    reference = [total.cpu().clone() for total in out]

    dense_weighted_sum(grads, factors, out)
    with backend_override("torch"):
        dense_weighted_sum([grad.cpu() for grad in grads], factors.cpu(), reference)

    for total, by_formula, by_torch in zip(out, exact, reference, strict=True):
        assert_near(total, by_formula)
        assert_near(total, by_torch)
    assert grads[4][1::3].isnan().all()


def test_contiguous_gradients_into_a_channels_last_sum(device):
    grads, factors = torch.randn(3, 4, 5, 2, 3, device=device), torch.rand(3, device=device)
    out = torch.zeros(4, 5, 2, 3, device=device).contiguous(memory_format=torch.channels_last)
    dense_weighted_sum([grads], factors, [out])
    assert_near(out, torch.tensordot(factors.double(), grads.double(), 1))


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="same batch size"):
        dense_sq_norms([torch.ones(2, 3), torch.ones(3, 3)])
    with pytest.raises(ValueError, match="factors"):
        dense_weighted_sum([torch.ones(2, 3)], torch.ones(3), [torch.zeros(3)])
    with pytest.raises(ValueError, match="cannot be summed"):
        dense_weighted_sum([torch.ones(2, 3)], torch.ones(2), [torch.zeros(2)])
