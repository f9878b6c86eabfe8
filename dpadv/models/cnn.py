"""Small convolutional networks, for any input size.

Max pooling comes before the activation. The result is the same, because tanh and ReLU are
increasing, and the activation then runs on fewer values.
"""

import torch
from torch import Tensor, nn

Shape = tuple[int, int, int]  # C, H, W
_MAX_FEATURE_SIDE = 8
_MIN_SIDE_TO_SHRINK = 24
_THRESHOLD_SLOPE = 12  # steep, but leaves an attack its gradient in float32


class Rescale(nn.Module):
    """[0, 1] to [-1, 1], by constants and never by statistics of the data."""

    def forward(self, x: Tensor) -> Tensor:
        return x * 2 - 1


class Gain(nn.Module):
    """Larger inputs let the next layer's weights be smaller, and so reach their size in fewer clipped steps."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class AddMirrors(nn.Module):
    """The batch, and then each of its images flipped from left to right."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, x.flip(-1)])


class MeanOfMirrors(nn.Module):
    """One row for each image again, after `AddMirrors`."""

    def forward(self, x: Tensor) -> Tensor:
        images, mirrors = x.chunk(2)
        return (images + mirrors) / 2


class SoftThreshold(nn.Module):
    """[0, 1] to nearly -1 below `level` and nearly 1 above it, so an attack can only use the pixels near it.

    It is increasing, so it changes the sign of no input gradient.
    """

    def __init__(self, level: float) -> None:
        super().__init__()
        self.level = level

    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh((x - self.level) * _THRESHOLD_SLOPE)


class Classifier(nn.Sequential):
    """A stack of layers that treat each image alone."""

    rowwise = True


def paper_cnn(shape: Shape, num_classes: int, width: int = 1) -> Classifier:
    """The network of "Differentially Private and Adversarially Robust Machine Learning"."""
    features = [
        *(nn.Conv2d(shape[0], 20 * width, 5, padding=2), _halve(), nn.ReLU()),
        *(nn.Conv2d(20 * width, 50 * width, 5, padding=2), _halve(), nn.ReLU()),
    ]
    return _with_head(features, shape, 500, nn.ReLU(), num_classes)


def tanh_cnn(shape: Shape, num_classes: int, width: int = 1) -> Classifier:
    """Two convolutions with tanh, after Tramèr and Boneh (2021). Tiny images get small kernels."""
    if min(shape[1:]) >= _MIN_SIDE_TO_SHRINK:
        # Their first layer, 8 x 8 at stride 2, is a 4 x 4 at stride 1 on 2 x 2 blocks. Written so, an attack
        # step measured 1.4 (grey) to 1.7 (colour) times as fast on a CPU.
        features = [
            *_blocks_as_channels(shape),
            *(nn.Conv2d(4 * shape[0], 16 * width, 4, padding=1), nn.MaxPool2d(2, stride=1), nn.Tanh()),
            *(nn.Conv2d(16 * width, 32 * width, 4, stride=2), nn.MaxPool2d(2, stride=1), nn.Tanh()),
        ]
    else:
        features = [
            *(nn.Conv2d(shape[0], 16 * width, 3, padding=1), _halve(), nn.Tanh()),
            *(nn.Conv2d(16 * width, 32 * width, 3, padding=1), nn.Tanh()),
        ]
    return _with_head(features, shape, 32 * width, nn.Tanh(), num_classes)


def lean_tanh_cnn(shape: Shape, num_classes: int, width: int = 1) -> Classifier:
    """Two small convolutions with tanh, and no hidden layer to gather noise."""
    features = [
        *(Gain(2), *_blocks_as_channels(shape)),
        *(nn.Conv2d(4 * shape[0], 32 * width, 3, padding=1), _halve(), nn.Tanh()),
        *(nn.Conv2d(32 * width, 32 * width, 3, padding=1), _halve(), nn.Tanh()),
    ]
    return _with_linear_head(features, shape, num_classes)


def deep_tanh_cnn(shape: Shape, num_classes: int, width: int = 1, *, doubled: bool = False) -> Classifier:
    """Six convolutions with tanh: the CIFAR-10 network of Tramèr and Boneh (2021).

    `doubled` inputs have about unit variance on photographs, as their standardised ones do.
    """
    features: list[nn.Module] = [Gain(2)] if doubled else []
    previous = shape[0]
    for channels in (32 * width, 64 * width, 128 * width):
        features += [nn.Conv2d(previous, channels, 3, padding=1), nn.Tanh()]
        features += [nn.Conv2d(channels, channels, 3, padding=1), _halve(), nn.Tanh()]
        previous = channels
    return _with_head(features, shape, 128, nn.Tanh(), num_classes)


def smooth_cnn(shape: Shape, num_classes: int, width: int = 1, *, mirrored: bool = False) -> Classifier:
    """Two convolutions with SiLU and average pooling, and one linear layer: for DP-Adv on photographs.

    `mirrored` averages an image's features with its mirror's, which cancels the noise that tells left from right.
    """
    # An attack turns the noise in fine filters against the model, so the filters see the image at half size.
    features: list[nn.Module] = [_average()] if min(shape[1:]) >= _MIN_SIDE_TO_SHRINK else []
    features += [Gain(4), nn.Conv2d(shape[0], 32 * width, 3, padding=1), nn.SiLU(), _average()]
    features += [nn.Conv2d(32 * width, 32 * width, 3, padding=1), nn.SiLU(), _average()]
    return _with_linear_head([AddMirrors(), *features, MeanOfMirrors()] if mirrored else features, shape, num_classes)


def _blocks_as_channels(shape: Shape) -> list[nn.Module]:
    odd = [nn.ZeroPad2d((0, shape[2] % 2, 0, shape[1] % 2))] if shape[1] % 2 or shape[2] % 2 else []
    return [*odd, nn.PixelUnshuffle(2)]


def _average() -> nn.Module:
    return nn.AvgPool2d(2, ceil_mode=True)


def _halve() -> nn.Module:
    return nn.MaxPool2d(2, ceil_mode=True)  # a side of 1 stays 1


def _with_head(
    features: list[nn.Module], shape: Shape, hidden: int, activation: nn.Module, num_classes: int
) -> Classifier:
    flat, size = _flattened(features, shape)
    return Classifier(Rescale(), *flat, nn.Linear(size, hidden), activation, nn.Linear(hidden, num_classes))


def _with_linear_head(features: list[nn.Module], shape: Shape, num_classes: int) -> Classifier:
    flat, size = _flattened(features, shape)
    return Classifier(Rescale(), *flat, nn.Linear(size, num_classes))


def _flattened(features: list[nn.Module], shape: Shape) -> tuple[list[nn.Module], int]:
    """The layers up to the first linear one, and the number of its inputs."""
    with torch.no_grad():
        _, channels, *sides = nn.Sequential(*features)(torch.zeros(1, *shape)).shape
    height, width = (min(side, _MAX_FEATURE_SIDE) for side in sides)
    # Noise grows with the number of weights, so a large image must not widen the first linear layer.
    pool = [nn.AdaptiveAvgPool2d((height, width))] if [height, width] != sides else []
    return [*features, *pool, nn.Flatten()], channels * height * width
