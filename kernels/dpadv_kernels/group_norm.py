"""GroupNorm for images that are channels-last, with each image's own weight and bias gradients.

torch's CUDA op copies such images to NCHW and back. Statistics are taken in fp32, and images keep their dtype.
"""

import torch
from torch import Tensor

from dpadv_kernels.backend import uses_triton
from dpadv_kernels.precision import result_dtype

WIDEST_GROUP = 1024  # channels; one program holds a whole group's


def group_norm_forward(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Return `F.group_norm` of x [N, C, *size], channels-last, and [N, 2, C]: each channel's mean and 1 / deviation."""
    given = _checked(x, groups, weight, bias)
    pixels = _pixels(x)
    if x.numel() and x.shape[1] <= groups * WIDEST_GROUP and uses_triton(x, *given):
        from dpadv_kernels import group_norm_triton

        out, statistics = group_norm_triton.forward(pixels, groups, weight, bias, eps)
    else:
        out, statistics = _forward_torch(pixels, groups, weight, bias, eps)
    return _images(out, x), statistics


def group_norm_backward(
    grad: Tensor, x: Tensor, statistics: Tensor, groups: int, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the gradient of x, channels-last, and [N, 2, C]: each image's gradients of the weight and the bias."""
    given = _checked(x, groups, weight)
    if grad.shape != x.shape or statistics.shape != (len(x), 2, x.shape[1]):
        raise ValueError(
            f"Got a gradient {list(grad.shape)} and statistics {list(statistics.shape)} for x {list(x.shape)}; "
            "expected the shapes that group_norm_forward returned."
        )
    arguments = _pixels(grad), _pixels(x), statistics.contiguous(), groups, weight
    if x.numel() and x.shape[1] <= groups * WIDEST_GROUP and uses_triton(x, grad, statistics, *given):
        from dpadv_kernels import group_norm_triton

        x_grad, affine_grads = group_norm_triton.backward(*arguments)
    else:
        x_grad, affine_grads = _backward_torch(*arguments)
    return _images(x_grad, x), affine_grads


def _checked(x: Tensor, groups: int, *affine: Tensor | None) -> list[Tensor]:
    given = [tensor for tensor in affine if tensor is not None]
    if x.ndim < 3 or groups < 1 or x.shape[1] % groups or any(tensor.shape != x.shape[1:2] for tensor in given):
        raise ValueError(
            f"Got x {list(x.shape)}, {groups} groups, and weight or bias {[list(tensor.shape) for tensor in given]}; "
            "expected [N, C, *size], a number of groups that divides C, and [C]."
        )
    return given


def _pixels(images: Tensor) -> Tensor:
    """[N, C, *size] as a contiguous [N, pixels, C]: a view if it is channels-last."""
    return images.detach().movedim(1, -1).contiguous().flatten(1, -2)


def _images(pixels: Tensor, like: Tensor) -> Tensor:
    # Detached, because autograd refuses in-place ops on a view that a custom function returns.
    return pixels.unflatten(1, like.shape[2:]).movedim(-1, 1).detach()


def _group_means(channels: Tensor, groups: int) -> Tensor:
    """For [N, C], each channel's group's mean."""
    grouped = channels.unflatten(1, (groups, -1))
    return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)


@torch.no_grad()
def _forward_torch(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    wide = x.to(result_dtype(x))
    mean = _group_means(wide.mean(1), groups)
    centred = wide - mean[:, None]
    inverse = (_group_means(centred.square().mean(1), groups) + eps).rsqrt()
    out = centred * (inverse if weight is None else inverse * weight)[:, None]
    return (out if bias is None else out + bias).to(x.dtype), torch.stack([mean, inverse], 1)


@torch.no_grad()
def _backward_torch(
    grad: Tensor, x: Tensor, statistics: Tensor, groups: int, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    mean, inverse = statistics.split(1, 1)
    grad, normal, gain = grad.to(statistics.dtype), (x - mean) * inverse, 1 if weight is None else weight
    sums = (grad * normal).sum(1), grad.sum(1)
    along, flat = (_group_means(total * gain, groups)[:, None] / x.shape[1] for total in sums)
    return ((grad * gain - flat - normal * along) * inverse).to(x.dtype), torch.stack(sums, 1)
