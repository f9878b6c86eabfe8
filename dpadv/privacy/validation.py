"""Layers that cannot be trained privately, and their replacements."""

from __future__ import annotations

import functools
import math

import torch
from torch import nn

from dpadv.gradients import PrivacyError
from dpadv.internals import BatchNorm, InstanceNorm


def unsupported_layers(model: nn.Module) -> list[PrivacyError]:
    """One error for each layer that, in its present mode, mixes examples or stores what it sees."""
    errors = []
    for name, layer in model.named_modules():
        where = f"{type(layer).__name__} {name!r}" if name else type(layer).__name__
        if _takes_batch_statistics(layer):
            errors.append(
                PrivacyError(
                    f"{where} normalises with batch statistics, so each record changes the others' gradients. "
                    "Replace it with GroupNorm (ModuleValidator.fix), or keep it in eval mode with public statistics."
                )
            )
        elif isinstance(layer, InstanceNorm) and layer.track_running_stats and layer.training:
            errors.append(
                PrivacyError(
                    f"{where} stores running statistics of the data, with no noise. "
                    "Set track_running_stats=False (ModuleValidator.fix)."
                )
            )
        elif isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            errors.append(PrivacyError(f"{where} rescales the rows that the data uses, with no noise. Drop max_norm."))
    return errors


def refuse_batch_statistics(model: nn.Module) -> None:
    for error in unsupported_layers(model):
        raise error


def replace_batch_norm(model: nn.Module, num_groups: int | None = None, per_channel: bool = False) -> nn.Module:
    """Swap each BatchNorm for a GroupNorm and drop InstanceNorm's running statistics, in place. Use the result."""

    @functools.cache  # a layer that is registered twice stays one layer
    def replacement(layer: BatchNorm) -> nn.Module:
        return _group_norm_like(layer, layer.num_features if per_channel else num_groups or _default_groups(layer))

    if isinstance(model, BatchNorm):
        return replacement(model)
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if isinstance(layer, BatchNorm):
            model.set_submodule(name, replacement(layer))
        elif isinstance(layer, InstanceNorm):
            layer.track_running_stats = False
            layer.running_mean = layer.running_var = layer.num_batches_tracked = None
    return model


def _takes_batch_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, BatchNorm) and (layer.training or layer.running_mean is None)


def _default_groups(layer: BatchNorm) -> int:
    groups = math.gcd(32, layer.num_features)
    # After a linear layer, a group of one or two features would normalise to a constant.
    return 1 if isinstance(layer, nn.BatchNorm1d) and layer.num_features < 4 * groups else groups


def _group_norm_like(layer: BatchNorm, num_groups: int) -> nn.GroupNorm:
    norm = nn.GroupNorm(num_groups, layer.num_features, eps=layer.eps, affine=layer.affine).train(layer.training)
    for name, param in layer.named_parameters():
        setattr(norm, name, nn.Parameter(torch.clone(param.detach()), param.requires_grad))
    return norm
