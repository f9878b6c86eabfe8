"""Differentially private, adversarially robust training for PyTorch."""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.4.0"

# Names load on first use, so that `import dpadv` and `dpadv --help` wait for nothing.
_EXPORTS = {
    "attacks": "FGSM PGD robust_accuracy",
    "gradients": "PrivacyError",
    "privacy.functional": "clipped_grad_sum per_example_grads",
    "privacy.randomized_response": "estimate_frequencies randomized_response",
    "training": "Recipe Trainer load_model",
    "dropin.engine": "PrivacyEngine",
    "dropin.accountant": "PLDAccountant PRVAccountant RDPAccountant create_accountant get_noise_multiplier",
    "dropin.loader": "BatchMemoryManager DPDataLoader wrap_data_loader",
    "dropin.module": "DPDDP DifferentiallyPrivateDistributedDataParallel GradSampleModule",
    "dropin.per_example": "per_example",
    "dropin.optimizer": "DPOptimizer",
    "dropin.schedulers": "ExponentialGradClip ExponentialNoise LambdaGradClip LambdaNoise StepGradClip StepNoise",
    "dropin.validator": "ModuleValidator UnsupportedModuleError",
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names.split()}
_SUBPACKAGES = ("attacks", "audit", "data", "models")

__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"dpadv.{name}")
    if name not in _HOME:
        raise AttributeError(f"module 'dpadv' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dpadv.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES, "__version__"]
