"""On a CPU, a dispatch mode sees everything that an op does, so a list of what it saw replays the op."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import dpadv_kernels as kernels
from tests.kernels.cases import square

KEY = bytes(range(32))


@pytest.mark.parametrize("draw", [kernels.uniform, kernels.normal])
def test_a_draw_is_one_op_and_each_replay_moves_on(draw):
    graph = make_fx(lambda state: draw((3, 5), state))(kernels.stream_state(KEY, "cpu"))
    (op,) = (node.target for node in graph.graph.nodes if node.op == "call_function")
    assert op.name() == f"dpadv::{draw.__name__}"
    assert [argument.name for argument in op._schema.arguments if argument.is_write] == ["state"]
    state, twin = (kernels.stream_state(KEY, "cpu") for _ in range(2))
    for _ in range(2):
        assert torch.equal(graph(state), draw((3, 5), twin))


def test_a_replayed_step_reads_its_radius_and_drops_other_rows():
    def step(a, g, radius, state):
        a = kernels.project_step(a, g, a, step_size=radius, radius=radius, norm="linf", lower=-9, upper=9)
        grads, out = kernels.outer_products(a, g, square(1)), torch.zeros(2, 2, 1, 1)
        factors = kernels.clip_factors(kernels.gram_sq_norms(a, g, square(1)), 1.0)
        kernels.outer_weighted_sum(a, g, factors, out, square(1))
        kernels.dense_weighted_sum([grads], factors, [out])
        kernels.add_noise([out], state, 1.0, 1.0)
        return out

    a, g = torch.randn(2, 4, 1, 2, 3, 3)
    graph = make_fx(step)(a, g, torch.tensor(0.1), kernels.stream_state(KEY, "cpu"))
    for broken in (slice(0, 2), slice(None)):
        g[broken] = torch.inf
        replayed, plain = (run(a, g, torch.tensor(0.3), kernels.stream_state(KEY, "cpu")) for run in (graph, step))
        assert torch.equal(replayed, plain)
