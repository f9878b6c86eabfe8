"""What the model sees of each record: augmented copies, each replaced by its adversarial example."""

import torch
from torch import Tensor, nn

from dpadv.training.hardware import has_native_bf16
from dpadv.training.plan import Plan


def make_views(model: nn.Module, x: Tensor, y: Tensor, plan: Plan, radius_share: Tensor, stream: Tensor) -> Tensor:
    """[B, V, C, H, W]. Row b depends on record b, the weights and randomness alone."""
    recipe, count = plan.recipe, plan.recipe.multiplicity
    layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last
    if count > 1:
        x, y = x.repeat_interleave(count, 0), y.repeat_interleave(count)
    if recipe.crop_padding or recipe.flip:
        x = augment(x, recipe.crop_padding, recipe.flip)
    x = x.contiguous(memory_format=layout)
    if recipe.adversarial:
        # An attack needs little precision, so unless told otherwise it takes bf16 even where gradients do not.
        bf16 = recipe.precision == "bf16" if recipe.precision else has_native_bf16(x.device)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16):
            x = plan.training_attack.perturb(model, x, y, stream, radius_share, rows=len(x))
    return x.unflatten(0, (-1, count))


def augment(x: Tensor, padding: int, flip: bool) -> Tensor:
    """Shift each image by up to `padding` pixels with mirrored edges, and mirror half of them, in one gather."""
    count, _, height, width = x.shape
    rows, columns = (_shifted(side, padding, count, x.device) for side in (height, width))
    if flip:
        columns = torch.where(torch.rand(count, 1, device=x.device) < 0.5, columns.flip(1), columns)
    images = torch.arange(count, device=x.device)
    return x.permute(0, 2, 3, 1)[images[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def _shifted(side: int, padding: int, count: int, device: torch.device) -> Tensor:
    """[count, side] source positions."""
    last = side - 1
    positions = torch.arange(side, device=device) + torch.randint(-padding, padding + 1, (count, 1), device=device)
    return (last - (last - positions.abs()).abs()).clamp(min=0)
