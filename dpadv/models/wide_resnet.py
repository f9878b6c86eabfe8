"""WRN-16-4 as De et al. (2022) train it privately: GroupNorm and weight standardisation."""

import torch.nn.functional as F
from torch import Tensor, nn

from dpadv.models.cnn import Classifier, Rescale, Shape

_GROUPS = 16


class StandardisedConv2d(nn.Conv2d):
    """A convolution whose filters each have mean 0 and norm 1."""

    def forward(self, x: Tensor) -> Tensor:
        # Channels innermost, so that a channels-last weight is read in place and a convolution needs no copy.
        filters = self.weight.movedim(1, -1)
        fan_in = filters[0].numel()
        norm = filters.new_full(filters.shape[1:], fan_in**-0.5)
        weight = F.layer_norm(filters, norm.shape, norm, eps=1e-4 / fan_in).movedim(-1, 1)
        return F.conv2d(x, weight, self.bias, self.stride, self.padding)


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = StandardisedConv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="linear")  # norm 1, so standardising leaves gradients' scale
    return conv


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(_GROUPS, inputs), _conv(inputs, outputs, 3, stride)
        self.norm2, self.conv2 = nn.GroupNorm(_GROUPS, outputs), _conv(outputs, outputs, 3)
        self.shortcut = _conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = F.relu(self.norm1(x))
        residual = self.conv2(F.relu(self.norm2(self.conv1(activated))))
        return residual + (x if self.shortcut is None else self.shortcut(activated))


def wrn_16_4(shape: Shape, num_classes: int, width: int = 1) -> Classifier:
    layers: list[nn.Module] = [Rescale(), _conv(shape[0], 16, 3)]
    previous = 16
    for channels, stride in ((64 * width, 1), (128 * width, 2), (256 * width, 2)):
        layers += [ResidualBlock(previous, channels, stride), ResidualBlock(channels, channels, 1)]
        previous = channels
    head = [nn.GroupNorm(_GROUPS, previous), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return Classifier(*layers, *head, nn.Linear(previous, num_classes))
