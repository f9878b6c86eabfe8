"""Gradient attacks, and accuracy under them."""

from dpadv.attacks.evaluation import robust_accuracy, survives
from dpadv.attacks.losses import cross_entropy, kl_divergence, margin
from dpadv.attacks.pgd import FGSM, PGD

__all__ = ["FGSM", "PGD", "cross_entropy", "kl_divergence", "margin", "robust_accuracy", "survives"]
