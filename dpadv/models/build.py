"""From a name to a model, and from a safetensors file to its starting weights."""

import inspect
import pkgutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from dpadv.models.cnn import Shape, SoftThreshold, deep_tanh_cnn, lean_tanh_cnn, paper_cnn, smooth_cnn, tanh_cnn
from dpadv.models.wide_resnet import wrn_16_4

BUILT_IN: dict[str, Callable[[Shape, int, int], nn.Sequential]] = {
    "paper-cnn": paper_cnn,
    "tanh-cnn": tanh_cnn,
    "lean-tanh-cnn": lean_tanh_cnn,
    "deep-tanh-cnn": deep_tanh_cnn,
    "deep-tanh-cnn-x2": partial(deep_tanh_cnn, doubled=True),
    "smooth-cnn": smooth_cnn,
    "mirrored-cnn": partial(smooth_cnn, mirrored=True),
    "wrn-16-4": wrn_16_4,
}
_BATCH_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def names_code(name: str) -> bool:
    """Whether building this model imports and runs code that the name points to."""
    return ":" in name


def build_model(
    name: str, shape: Shape, num_classes: int, *, width: int = 1, pixel_threshold: float | None = None
) -> nn.Module:
    """A built-in model, a torchvision classifier, or what `package.module:factory` returns."""
    if name in BUILT_IN:
        model = BUILT_IN[name](shape, num_classes, width)
        if pixel_threshold is not None:
            model[0] = SoftThreshold(pixel_threshold)  # in place of Rescale
        return model
    if width != 1 or pixel_threshold is not None:
        setting = "width" if width != 1 else "pixel_threshold"
        raise ValueError(f"{setting} applies to the built-in models only, not to {name!r}: leave it out")
    return _from_factory(name, shape, num_classes) if names_code(name) else _from_torchvision(name, num_classes)


def _from_factory(name: str, shape: Shape, num_classes: int) -> nn.Module:
    offered = {"num_classes": num_classes, "in_channels": shape[0], "input_shape": shape}
    try:
        factory = pkgutil.resolve_name(name)
        signature = inspect.signature(factory)
        arguments = {key: value for key, value in offered.items() if key in signature.parameters}
        signature.bind(**arguments)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"cannot use the model {name!r} ({error}): name an importable package.module:factory "
            f"that needs no arguments but {', '.join(offered)}"
        ) from error
    model = factory(**arguments)
    if not isinstance(model, nn.Module):
        raise ValueError(f"the model factory {name!r} returned a {type(model).__name__}: return a torch.nn.Module")
    return model


def _from_torchvision(name: str, num_classes: int) -> nn.Module:
    import torchvision

    if name not in torchvision.models.list_models(torchvision.models):
        raise ValueError(
            f"unknown model {name!r}: give one of {', '.join(BUILT_IN)}, "
            "a torchvision classifier such as resnet18, or package.module:factory"
        )
    one_output = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
    model = torchvision.models.get_model(name, weights=None, num_classes=num_classes, **one_output)
    # A hook and not a wrapper, so that the weights keep the names that public checkpoints use.
    model.register_buffer("input_mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
    model.register_buffer("input_std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)
    model.register_forward_pre_hook(_as_imagenet)
    return model


def _as_imagenet(model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Scale by ImageNet's public constants. A grey image broadcasts to three channels."""
    return (inputs[0] - model.get_buffer("input_mean")) / model.get_buffer("input_std")


def load_starting_weights(model: nn.Module, path: str | Path) -> list[str]:
    """Load weights, and return their names. A last layer made for other classes stays fresh; all else must match."""
    try:
        given = load_file(Path(path).expanduser())
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{path}: not a readable safetensors file ({error}): check the path and format") from error
    own = model.state_dict(keep_vars=True)
    last_layer = [name for name, _ in model.named_parameters()][-1].rpartition(".")[0]
    fitting = {name: value for name, value in given.items() if name in own and value.shape == own[name].shape}
    loaded = {id(own[name]) for name in fitting}  # tied weights are saved under one of their names
    for name, value in own.items():
        new_head = name in given and name.rpartition(".")[0] == last_layer
        if id(value) not in loaded and not new_head and not name.endswith("num_batches_tracked"):
            found = f"shape {tuple(given[name].shape)}" if name in given else "nothing"
            raise ValueError(
                f"{path} has {found} for {name!r}, where the model needs shape {tuple(value.shape)}: "
                "give weights made for this model"
            )
    if unused := sorted(name for name in given if name not in own and not name.endswith(_BATCH_STATISTICS)):
        raise ValueError(f"{path} has {unused[0]!r}, which the model lacks: give weights made for this model")
    model.load_state_dict(fitting, strict=False)
    return list(fitting)
