"""The reference for every gradient test: plain PyTorch in float64, one example at a time."""

import copy

import torch
from torch.utils._pytree import tree_map


def example_grads(model, loss, *batch):
    """{name: [B, *shape]} for `loss(model, *example)`."""
    model = copy.deepcopy(model).double()
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    batch = tree_map(lambda t: t.double() if t.is_floating_point() else t, batch)
    rows = {name: [] for name in params}
    for b in range(len(batch[0])):
        model.zero_grad()
        loss(model, *(column[b : b + 1].clone() for column in batch)).backward()
        for name, param in params.items():
            rows[name].append(torch.zeros_like(param) if param.grad is None else param.grad.to_dense().clone())
    return {name: torch.stack(grads) for name, grads in rows.items()}


def norms(grads):
    return torch.cat([rows.reshape(len(rows), -1) for rows in grads.values()], 1).norm(dim=1)


def clip_half(grads):
    """A bound that clips about half of the examples, and the clipped sum under it."""
    lengths = norms(grads)
    bound = lengths.quantile(0.5).item()
    factors = (bound / lengths).clamp(max=1)
    return bound, {name: torch.tensordot(factors, rows, 1) for name, rows in grads.items()}


def flat(tensors):
    tensors = tensors.values() if isinstance(tensors, dict) else tensors
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def assert_same(actual, expected, tolerance):
    """Each parameter is within `tolerance` of its own size, or of a thousandth of the whole if it is smaller."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * flat(expected).norm()
    assert floor > 0
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        assert (actual[name].double() - value).norm() <= tolerance * max(value.norm(), floor), name
