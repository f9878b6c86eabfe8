"""Gradient attacks, and accuracy under them. See docs/attacks.md."""

from dpadv.attacks.evaluation import robust_accuracy, survives
from dpadv.attacks.losses import binary_cross_entropy, cross_entropy, kl_divergence, margin, squared_error
from dpadv.attacks.pgd import FGSM, PGD

__all__ = [
    "FGSM",
    "PGD",
    "binary_cross_entropy",
    "cross_entropy",
    "kl_divergence",
    "margin",
    "robust_accuracy",
    "squared_error",
    "survives",
]
