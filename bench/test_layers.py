"""A DP step for each kind of layer, beside non-private training and Opacus's hooks: `pytest bench/test_layers.py`."""

import pytest
import torch
from torch import nn

from bench import sides
from bench.measure import ON_GPU, check, prepared, seconds
from bench.sides import Side
from bench.workloads import Recurrent, Workload
from dpadv.models.cnn import Rescale
from dpadv.models.wide_resnet import StandardisedConv2d
from tests import zoo

BATCH = 1024 if ON_GPU else 64


class Head(nn.Module):
    """Ten logits from any output, with no weights of its own."""

    def forward(self, x):
        return x.flatten(1)[:, : x[0].numel() // 10 * 10].unflatten(1, (10, -1)).tanh().mean(2)


def layer(build, *shape, **options):
    return Workload(lambda: nn.Sequential(*build(), Head()), shape, **options)


def after_conv(norm):
    return layer(lambda: [nn.Conv2d(3, 32, 1), zoo.shaken(norm())], 3, 32, 32)


def attention():
    mha = nn.MultiheadAttention(256, 4, batch_first=True)
    return [zoo.Net(lambda m, x: m.mha(x, x, x, need_weights=False)[0], mha=mha)]


def lora():
    import peft

    config = peft.LoraConfig(r=8, target_modules=["0"], init_lora_weights=False)
    return [peft.get_peft_model(nn.Sequential(nn.Linear(512, 512)), config)]


def class_token():
    def forward(m, x):
        return m.out(torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.places)

    return [zoo.Net(forward, token=torch.randn(1, 1, 256), places=torch.randn(33, 256), out=nn.Linear(256, 256))]


LAYERS = {
    "linear": layer(lambda: [nn.Linear(512, 512)], 32, 512),
    "conv1d": layer(lambda: [nn.Conv1d(64, 64, 5)], 64, 256),
    "conv2d": layer(lambda: [nn.Conv2d(32, 64, 3)], 32, 16, 16),
    "conv2d, depthwise": layer(lambda: [nn.Conv2d(64, 64, 3, groups=64)], 64, 16, 16),
    "conv2d, reflect, dilated": layer(lambda: [nn.Conv2d(32, 64, 3, 1, 2, 2, padding_mode="reflect")], 32, 16, 16),
    "conv3d": layer(lambda: [nn.Conv3d(16, 32, 3)], 16, 8, 8, 8),
    "transposed conv": layer(lambda: [nn.ConvTranspose2d(64, 32, 4, 2, 1)], 64, 8, 8),
    # Centred inputs, or the gradients would cancel almost wholly and be clipped more than the oracle clips them.
    "weight standardisation": layer(lambda: [Rescale(), StandardisedConv2d(32, 64, 3)], 32, 16, 16),
    "group norm": after_conv(lambda: nn.GroupNorm(8, 32)),
    "instance norm": after_conv(lambda: nn.InstanceNorm2d(32, affine=True)),
    "layer norm": layer(lambda: [nn.LayerNorm(512)], 64, 512),
    "rms norm": layer(lambda: [nn.RMSNorm(512, eps=1e-5)], 64, 512),
    "embedding": layer(lambda: [nn.Embedding(8192, 128, padding_idx=0)], 64, vocabulary=8192),
    "tied embedding": layer(lambda: [zoo.Net(zoo.tied, table=nn.Embedding(4096, 128))], 16, vocabulary=4096),
    "attention": layer(attention, 32, 256),
    "lstm": Workload(Recurrent, (32,), vocabulary=8192),
    "gru": Workload(lambda: Recurrent(nn.GRU), (32,), vocabulary=8192),
    "lora": layer(lora, 32, 512),
    "class token": layer(class_token, 32, 256),
}
SIDES = [
    Side("non-private", sides.non_private),
    Side("Opacus as written", sides.with_opacus, for_opacus=True),
    Side("drop-in", sides.drop_in),
]


@pytest.mark.parametrize("side", SIDES, ids=lambda side: side.name)
@pytest.mark.parametrize("name", LAYERS)
def test_layer(benchmark, name, side):
    try:
        if side.name != "non-private":
            check(side, LAYERS[name])
    except Exception as error:
        if not side.for_opacus:
            raise
        pytest.skip(f"Opacus fails or does not match the oracle: {type(error).__name__}")
    benchmark.group = name
    benchmark.pedantic(seconds, (prepared(side, LAYERS[name], BATCH),), rounds=9, warmup_rounds=2)
