"""Image classifiers. Each takes N x C x H x W in [0, 1] and returns logits."""

from dpadv.models.build import BUILT_IN, build_model, load_starting_weights, names_code

__all__ = ["BUILT_IN", "build_model", "load_starting_weights", "names_code"]
