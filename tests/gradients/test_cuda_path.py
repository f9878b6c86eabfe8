"""What the engine asks of a GPU, on the null device."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from dpadv import FGSM, clipped_grad_sum
from dpadv.gradients import channels_last_ops, example_gradients
from dpadv.gradients.forms import Dense, Outer
from dpadv.models import build_model
from dpadv.privacy.clipping import Clipping, zero_sum
from tests import null_gpu, zoo

pytestmark = [pytest.mark.null_gpu, pytest.mark.filterwarnings("error::dpadv.gradients.SlowPathWarning")]


class Ops(TorchDispatchMode):
    """Notes each op's name and the shapes and strides of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func.__name__, [(x.shape, x.stride()) for x in args if isinstance(x, torch.Tensor)]))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("bf16", [False, True])
def test_the_wide_resnet_copies_no_activations_and_keeps_no_large_gradients(bf16):
    model = build_model("wrn-16-4", (3, 32, 32), 10).to("cuda", memory_format=torch.channels_last)
    x = torch.zeros(200, 3, 32, 32, device="cuda").to(memory_format=torch.channels_last)
    y, params = torch.zeros(len(x), dtype=torch.long, device="cuda"), list(model.parameters())
    sums = [zero_sum(param) for param in params]

    def plain():
        with channels_last_ops(x):
            torch.autograd.grad(F.cross_entropy(model(x), y), params)

    def private():
        Clipping(1.0).add(example_gradients(model, lambda x, y: F.cross_entropy(model(x), y), x, y), params, sums)

    peaks = {}
    with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
        for step in (plain, private, lambda: FGSM(0.1)(model, x, y)):
            with Ops() as ops:
                step()
            copied = [tensors[0][0] for name, tensors in ops.seen if name.startswith(("clone", "copy_", "_to_copy"))]
            assert not [shape for shape in copied if shape[:1] == (len(x),) and shape.numel() > x.numel()]
            assert not [name for name, _ in ops.seen if "group_norm" in name]
        for step in (plain, private):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with null_gpu.counts() as seen:
                step()
            peaks[step] = torch.cuda.max_memory_allocated() - before
            assert seen.syncs == 0
    assert peaks[private] <= 1.5 * peaks[plain]


@pytest.fixture
def switches():
    """torch's TF32 switches for convolutions and for matrix products, put back afterwards."""
    both = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    before = [switch.fp32_precision for switch in both]
    yield both
    both[0].fp32_precision, both[1].fp32_precision = before


def forms_of(model, x):
    model = model.cuda()
    return example_gradients(model, lambda x: model(x).sum(), x.cuda()).forms


@pytest.mark.parametrize("convolutions", ["ieee", "tf32"])
@pytest.mark.parametrize("products", ["ieee", "tf32"])
def test_a_pair_follows_torchs_tf32_switch_for_its_op(convolutions, products, switches):
    switches[0].fp32_precision, switches[1].fp32_precision = convolutions, products
    for name, param, switch in (
        ("conv2d, wide", "weight", convolutions),
        ("linear", "weight", products),
        ("weight and its transpose", "a.weight", products),
    ):
        model, (x,), _ = zoo.build(name)
        assert not example_gradients(model, lambda x, m=model: m(x).sum(), x).forms[model.get_parameter(param)].tf32
        assert forms_of(model, x)[model.get_parameter(param)].tf32 == (switch == "tf32")
    model, (ids,), _ = zoo.build("embedding, tied")
    assert not forms_of(model, ids)[model.table.weight].outer.tf32


def test_faster_products_make_materialising_pay_later(switches):
    switches[0].fp32_precision = "ieee"
    layer, x = nn.Conv2d(64, 64, 3, padding=1), torch.zeros(2, 64, 32, 32)
    assert type(forms_of(layer, x)[layer.weight]) is Dense
    with torch.autocast("cuda", torch.bfloat16):
        assert type(forms_of(layer, x)[layer.weight]) is Outer


def test_padded_pooling_never_goes_backward_in_channels_last():
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.AvgPool2d(3, 1, 1), nn.Flatten(), nn.Linear(100, 3)).cuda()
    x, y = torch.zeros(4, 2, 5, 5, device="cuda"), torch.zeros(4, dtype=torch.long, device="cuda")
    with Ops() as ops:
        clipped_grad_sum(model, F.cross_entropy, x, y, max_grad_norm=1.0)
        FGSM(0.1)(model, x, y)
    inputs = [tensors[1] for name, tensors in ops.seen if name.startswith("avg_pool2d_backward")]
    assert inputs == [((4, 4, 5, 5), (100, 25, 5, 1))] * 2
