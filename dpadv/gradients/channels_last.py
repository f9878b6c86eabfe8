"""What images need on an accelerator once we have made them channels-last: a GroupNorm, and safe average pooling."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

import dpadv_kernels as kernels
from dpadv.internals import saved_tensor_hooks, vmap_level, without_dispatch
from dpadv_kernels.backend import uses_triton

AVERAGE_POOLS = (F.avg_pool1d, F.avg_pool2d)  # torch runs the first as the second
_BACKWARD_PASSES = {func: without_dispatch(func) for func in (torch.autograd.backward, torch.autograd.grad)}


def channels_last_ops(x: Tensor) -> AbstractContextManager[Any]:
    """Enter this to call a model directly on `x`, and for the backward pass too if the model may use checkpoints.

    The engine does the same by its own rules.
    """
    return _ChannelsLastOps() if uses_triton(x) else safe_pooling(x.device)


def safe_pooling(device: torch.device) -> AbstractContextManager[Any]:
    """The part of `channels_last_ops` that makes gradients right, without the part that makes them fast."""
    return _SafePooling() if pools_wrongly(device) else nullcontext()


class _SafePooling(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in AVERAGE_POOLS:
            return average_pool(func, *args, **kwargs)
        if func is Tensor.backward:
            func, args = torch.autograd.backward, (*args, kwargs.pop("gradient", None))
        if func in _BACKWARD_PASSES:
            with self:  # a checkpoint runs its layers again in there
                return _BACKWARD_PASSES[func](*args, **kwargs)
        return func(*args, **kwargs)


class _ChannelsLastOps(_SafePooling):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A checkpoint must save the same tensors when it runs again, which may be outside this mode.
        if func is F.group_norm and vmap_level() is None and saved_tensor_hooks() is None:
            affine = kwargs["weight"], kwargs["bias"]
            if suits_group_norm(args[0], args[1], *affine):
                return group_norm(args[0], args[1], *affine, kwargs["eps"])
        return super().__torch_function__(func, types, args, kwargs)


def average_pool(func: Callable[..., Tensor], input: Tensor, *args: Any, **options: Any) -> Tensor:
    """With padding, the backward pass on channels-last images is wrong on CUDA in some releases of torch.

    See https://github.com/pytorch/pytorch/issues/188344. The op picks its layout by the input that it saved.
    """
    padding = args[2] if len(args) > 2 else options.get("padding", 0)
    padded = any(padding) if isinstance(padding, list | tuple) else padding
    if not (padded and input.requires_grad and pools_wrongly(input.device)) or input.stride(-1) == 1 < input.stride(1):
        return func(input, *args, **options)
    out = func(input.clone(memory_format=torch.contiguous_format), *args, **options)
    return out.contiguous(memory_format=torch.channels_last) if out.dim() == 4 else out


def pools_wrongly(device: torch.device) -> bool:
    return device.type != "cpu"


def suits_group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Whether the kernel applies. Arguments that do not fit are left for torch to refuse."""
    if x.dim() != 4 or not x.is_floating_point() or not x.is_contiguous(memory_format=torch.channels_last):
        return False
    affine = [tensor for tensor in (weight, bias) if tensor is not None]
    fits = groups > 0 and x.shape[1] % groups == 0 and all(tensor.shape == x.shape[1:2] for tensor in affine)
    return fits and 0 < x.shape[1] <= groups * kernels.WIDEST_GROUP and uses_triton(x, *affine)


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, probe: Tensor | None = None
) -> Tensor:
    """`F.group_norm` in x's dtype. The gradient of `probe`, [N, 2, C], is each image's of the weight and the bias."""
    return _GroupNorm.apply(x, weight, bias, probe, groups, eps)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, probe: Any, groups: int, eps: float) -> Tensor:
        out, statistics = kernels.group_norm_forward(x, groups, weight, bias, eps)
        ctx.save_for_backward(x, weight, statistics)
        ctx.groups, ctx.eps = groups, eps
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, statistics = ctx.saved_tensors
        if torch.is_grad_enabled():
            x_grad, each = _differentiable_backward(grad, x, weight, ctx.groups, ctx.eps)
        else:
            x_grad, each = kernels.group_norm_backward(grad, x, statistics, ctx.groups, weight)
        wanted = ctx.needs_input_grad
        affine = each.sum(0).unbind() if wanted[1] or wanted[2] else (None, None)
        return (
            *(value if want else None for value, want in zip((x_grad, *affine, each), wanted[:4], strict=True)),
            None,
            None,
        )


def _differentiable_backward(grad: Tensor, x: Tensor, weight: Any, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """For `create_graph=True`, as a gradient penalty needs."""
    x, grad = (x if x.requires_grad else x.detach().requires_grad_()).float(), grad.float()
    normal = F.group_norm(x, groups, eps=eps)
    scaled = grad if weight is None else grad * weight[:, None, None]
    (x_grad,) = torch.autograd.grad(normal, x, scaled, create_graph=True)
    return x_grad, torch.stack([(grad * normal).sum((2, 3)), grad.sum((2, 3))], 1)
