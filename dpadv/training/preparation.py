"""The model and the optimizer that a recipe asks for, made from public values alone."""

from pathlib import Path

import torch
from torch import Tensor, nn

from dpadv.internals import BatchNorm
from dpadv.models import build_model, load_starting_weights
from dpadv.models.cnn import Shape
from dpadv.privacy.validation import refuse_batch_statistics, replace_batch_norm
from dpadv.training.recipe import CUSTOM_MODEL, Recipe
from dpadv.training.weight_files import WeightFile, changed_weights_error, describe


def architecture(recipe: Recipe, shape: Shape, num_classes: int, given: nn.Module | None) -> nn.Module:
    """The recipe's model, or the given one, with the layers that the released weights fit."""
    if given is None and recipe.model == CUSTOM_MODEL:
        raise ValueError("this run trained a module that was passed in from Python: pass one like it as `model=`")
    model = given
    if model is None:
        model = build_model(
            recipe.model, shape, num_classes, width=recipe.width, pixel_threshold=recipe.pixel_threshold
        )
    elif recipe.model == CUSTOM_MODEL and recipe.width != 1 and "width" in recipe.origin.pinned:
        raise ValueError("width applies to the built-in models only, not to a module that is passed in: leave it out")
    if given is None and recipe.batch_norm and "batch_norm" in recipe.origin.pinned and not _has_batch_norm(model):
        raise ValueError(f"{recipe.model} has no BatchNorm, so batch_norm would have no effect: leave it out")
    return replace_batch_norm(model) if recipe.batch_norm == "group" else model


def prepare_for_training(model: nn.Module, recipe: Recipe) -> WeightFile | None:
    """Load the starting weights, freeze what is not to be trained, and refuse what would leak."""
    if recipe.private and recipe.batch_norm is None and _has_batch_norm(model):
        raise ValueError(
            "the model has BatchNorm, whose statistics mix records and are released without noise: set batch_norm "
            '(--batch-norm) to "frozen" to keep those of the starting weights, or to "group" to use GroupNorm'
        )
    file = None
    if recipe.weights is not None:
        file = describe(Path(recipe.weights))
        if recipe.origin.weights_sha256 not in (None, file.sha256):
            raise changed_weights_error(recipe.weights)
        file.mark(model, load_starting_weights(model, recipe.weights))
    if recipe.train_only:
        _freeze_all_but(model, recipe.train_only)
    if not any(p.requires_grad for p in model.parameters()):
        raise ValueError("the model has no trainable parameters")
    if recipe.private:
        refuse_batch_statistics(training_mode(model, recipe))
    model.eval()
    return file


def _has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, BatchNorm) for module in model.modules())


def training_mode(model: nn.Module, recipe: Recipe) -> nn.Module:
    model.train()
    if recipe.batch_norm == "frozen":
        for module in model.modules():
            if isinstance(module, BatchNorm):
                module.eval()
    return model


def _freeze_all_but(model: nn.Module, layers: tuple[str, ...]) -> None:
    params = dict(model.named_parameters())
    chosen: set[str] = set()
    for layer in layers:
        inside = {name for name in params if f"{name}.".startswith(f"{layer}.")}
        if not inside:
            known = ", ".join(dict.fromkeys(name.split(".")[0] for name in params))
            raise ValueError(f"train_only names {layer!r}, which has no parameters: the model's layers are {known}")
        chosen |= inside
    for name, param in params.items():
        param.requires_grad_(name in chosen)


def choose_memory_format(model: nn.Module, blank: Tensor, num_classes: int) -> torch.memory_format:
    """Check on blank images that the model fits the data, and switch it to channels_last if it can take that."""
    try:
        with torch.no_grad():
            logits = model(blank)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise ValueError(
            f"the model fails on images of shape {tuple(blank.shape[1:])} ({error}): use another model or image size"
        ) from error
    if not isinstance(logits, Tensor) or logits.shape != (len(blank), num_classes):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise ValueError(
            f"the model returns {found} for {len(blank)} images: return one logit for each of the {num_classes} classes"
        )
    try:
        with torch.no_grad():
            lay_out(model, torch.channels_last)(blank.to(memory_format=torch.channels_last))
    except RuntimeError:  # `x.view(len(x), -1)` needs the ordinary layout
        lay_out(model, torch.contiguous_format)
        return torch.contiguous_format
    return torch.channels_last


def lay_out(model: nn.Module, memory_format: torch.memory_format) -> nn.Module:
    for param in model.parameters():
        if param.dim() == 4:
            param.data = param.data.to(memory_format=memory_format, copy=True)
    return model


def make_optimizer(model: nn.Module, recipe: Recipe, learning_rate: float) -> torch.optim.Optimizer:
    params = [p for p in model.parameters() if p.requires_grad]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(params, learning_rate, momentum=recipe.momentum, weight_decay=recipe.weight_decay)
    kind = torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW
    return kind(params, learning_rate, betas=(recipe.momentum, 0.999), weight_decay=recipe.weight_decay)
