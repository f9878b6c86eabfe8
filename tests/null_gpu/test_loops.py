"""The functional API, attacks and the drop-in on CUDA."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpadv
from dpadv.internals import DispatchMode
from tests import null_gpu

pytestmark = pytest.mark.null_gpu


class MovesItsInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(16, 3)).cuda()

    def forward(self, x):
        return self.layers(F.dropout(x.cuda(), training=True))


def loss(logits, y):
    return F.cross_entropy(logits, y.to(logits.device))


def drop_in(model, x, y):
    model, optimizer, loader = dpadv.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(TensorDataset(x.cpu(), y.cpu()), batch_size=len(x)),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    for x, y in loader:
        loss(model(x), y).backward()
        optimizer.step()


INTERFACES = {
    "functional": lambda model, x, y: dpadv.clipped_grad_sum(model, loss, x, y, max_grad_norm=1.0),
    "attack": lambda model, x, y: dpadv.PGD(0.1, 0.1, 1)(model, x, y.cuda()),
    "drop-in": drop_in,
}


class Noting(DispatchMode):
    """Notes `read()` at each op whose name holds one of `words`."""

    def __init__(self, read, *words):
        super().__init__()
        self.read, self.words, self.seen = read, words, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        on_gpu = any(isinstance(arg, torch.Tensor) and arg.is_cuda for arg in args)
        if on_gpu and any(word in op.name() for word in self.words):
            self.seen.append((op.name(), self.read()))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("interface", INTERFACES)
def test_dropout_is_secret_when_the_model_moves_cpu_inputs(interface):
    with Noting(torch.cuda.initial_seed, "dropout", "bernoulli") as noted:
        for _ in range(2):
            torch.manual_seed(0)
            INTERFACES[interface](MovesItsInputs(), torch.rand(5, 3, 6, 6), torch.zeros(5, dtype=torch.long))
    seeds = {seed for name, seed in noted.seen if "backward" not in name}
    assert len(seeds) == 2 and 0 not in seeds and torch.cuda.initial_seed() == 0


@pytest.mark.parametrize("interface", INTERFACES)
def test_no_kernel_may_choose_tf32_where_the_batch_size_is_private(interface, request):
    def switches():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision

    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    x, y = torch.rand(5, 3, 6, 6, device="cuda"), torch.zeros(5, dtype=torch.long, device="cuda")
    with Noting(switches, "convolution", "mm") as noted:
        INTERFACES[interface](MovesItsInputs(), x, y)
    assert "aten::convolution_backward" in dict(noted.seen) and {seen for _, seen in noted.seen} == {("ieee", "ieee")}
    assert switches() == ("tf32", "tf32")


@pytest.mark.parametrize("bound", [1.0, [1.0] * 6])
def test_clipping_reads_nothing_back(bound):
    model, x, y = MovesItsInputs(), torch.rand(5, 3, 6, 6, device="cuda"), torch.zeros(5, dtype=torch.long).cuda()
    for _ in range(2):
        with null_gpu.counts() as seen:
            dpadv.clipped_grad_sum(model, loss, x, y, max_grad_norm=bound)
    assert seen.launches and not seen.syncs


def stacked(rows):
    return torch.stack([x for x, _ in rows]), torch.stack([y for _, y in rows])


@pytest.mark.parametrize("collate", [None, stacked])
def test_a_checked_step_of_the_drop_in_reads_nothing_back(collate):
    model, dataset = MovesItsInputs(), TensorDataset(torch.rand(400, 3, 6, 6), torch.arange(400) % 3)
    model, optimizer, loader = dpadv.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.AdamW(model.parameters()),
        data_loader=DataLoader(dataset, batch_size=50, collate_fn=collate),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    syncs = []
    for x, y in loader:
        x, y = x.cuda(), y.cuda()
        with null_gpu.counts() as seen:
            logits = model((x - x.mean((1, 2, 3), keepdim=True)) / 2)
            (F.cross_entropy(logits, y) + logits.square().sum() / len(x)).backward()
            optimizer.step()
            optimizer.zero_grad()
        syncs.append(seen.syncs)
    assert seen.launches and not any(syncs[2:])
    with pytest.raises(dpadv.PrivacyError, match="several records"):
        for x, y in loader:
            F.cross_entropy(model(x.cuda() / x.cuda().max()), y.cuda()).backward()
            optimizer.step()
