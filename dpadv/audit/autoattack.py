"""AutoAttack (Croce and Hein 2020), through the optional package pyautoattack."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

from dpadv.attacks import PGD
from dpadv.attacks.functions import as_module
from dpadv.attacks.targets import Reading
from dpadv.attacks.victim import outside_inference
from dpadv.audit.records import class_logits
from dpadv.privacy.randomness import secret_rng
from dpadv.training.evaluation import PUBLIC_KEY

MAX_TARGET_CLASSES = 9
# The L2 Square attack starts from a grid of five tiles a side.
MIN_SIDE_FOR_L2_SQUARE = 5


def why_not(inputs: Tensor, attack: PGD, labels: Tensor) -> str | None:
    """What keeps AutoAttack from running on inputs like these, if anything."""
    if find_spec("pyautoattack") is None:
        return "pyautoattack is not installed (pip install 'dpadv[autoattack]')"
    sides = zip(attack.bounds or (-1, -1), (0, 1), strict=True)
    if inputs.ndim != 4 or not all(torch.as_tensor(side == end).all() for side, end in sides):
        return "it needs N × C × H × W images in [0, 1]"
    if len(torch.as_tensor(attack.radius).unique()) > 1:
        return "it needs one radius for all channels"
    if labels.ndim != 1:
        return "it needs one class for each image"
    return None


def attack_names(num_classes: int, norm: str, side: int) -> list[str]:
    """The standard ensemble, as far as it is defined: the DLR loss needs three classes, its targeted form four."""
    second = {2: [], 3: ["apgd-dlr"]}.get(num_classes, ["apgd-t"])
    square = ["square"] if norm == "linf" or side >= MIN_SIDE_FOR_L2_SQUARE else []
    return ["apgd-ce", *second, "fab-t", *square]


def survives_autoattack(
    model: nn.Module, images: Tensor, labels: Tensor, *, reading: Reading, radius: float, norm: str, num_classes: int
) -> np.ndarray:
    from pyautoattack import AutoAttack

    labels, dtype = reading.labels(labels), images.dtype
    logits = partial(class_logits, model, reading)
    classifier, images = as_module(lambda x: logits(x.to(dtype))), images.float()
    adversary = AutoAttack(
        classifier, eps=radius, norm=norm.capitalize(), device=images.device, seed=0, version="standard"
    )
    adversary.attacks_to_run = attack_names(num_classes, norm, min(images.shape[2:]))
    targets = min(num_classes - 1, MAX_TARGET_CLASSES)
    adversary.apgd_targeted.n_target_classes = adversary.fab.n_target_classes = targets
    # It reseeds torch's global generators; the caller's are put back afterwards.
    with secret_rng(PUBLIC_KEY, images.device), outside_inference(model):
        adversarial, _ = adversary.run_standard_evaluation(images, labels, batch_size=len(images))
    with torch.no_grad():
        return (classifier(adversarial).argmax(dim=1) == labels).numpy(force=True)
