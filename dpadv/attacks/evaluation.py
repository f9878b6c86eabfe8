"""Accuracy under attack."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from dpadv.attacks.pgd import PGD
from dpadv.attacks.victim import as_victim
from dpadv.gradients.batching import pieces
from dpadv.privacy.randomness import Secrets, subkey


def survives(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    attack: PGD | None,
    *,
    batch_size: int | None = None,
    key: bytes | None = None,
) -> Tensor:
    """For each example, whether the model is right on it as it is, and after every restart of `attack`.

    `x` is float, or uint8 in 0 to 255, on any device. Autocast is off. The result is on the CPU.
    """
    if len(x) != len(y):
        raise ValueError(f"There are {len(x)} inputs and {len(y)} labels: each input needs one.")
    key = key or Secrets().key("evaluation")
    weight = next(model.parameters(), torch.empty(0, device=x.device))
    alive = torch.zeros(len(x), dtype=torch.bool)
    batch_size = batch_size or 1024
    with as_victim(model) as victim, torch.no_grad(), torch.autocast(weight.device.type, enabled=False):

        def is_right(inputs: Tensor, labels: Tensor) -> Tensor:
            logits = torch.cat([victim(victim.laid_out(inputs[rows])) for rows in pieces(victim.model, inputs)])
            return (logits.argmax(1) == labels) & ~logits.isnan().any(1)

        for start in range(0, len(x), batch_size):
            inputs = x[start : start + batch_size].to(weight) / (255 if x.dtype == torch.uint8 else 1)
            labels = y[start : start + batch_size].to(weight.device)
            right = is_right(inputs, labels)
            for restart in range(attack.restarts if attack else 0):
                # An example that is already lost needs no more attacking.
                if attack and len(left := right.nonzero()[:, 0]):
                    x_adv = _once(attack)(model, inputs[left], labels[left], key=subkey(key, "rows", start, restart))
                    right[left] = is_right(x_adv, labels[left])
            alive[start : start + batch_size] = right.cpu()
    return alive


def robust_accuracy(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    attack: PGD | None,
    *,
    batch_size: int | None = None,
    key: bytes | None = None,
) -> float:
    """The share of examples that `survives` finds. With no attack it is the clean accuracy."""
    if not len(x):
        raise ValueError("There are no examples, so there is no accuracy to report.")
    return survives(model, x, y, attack, batch_size=batch_size, key=key).double().mean().item()


def _once(attack: PGD) -> PGD:
    settings: dict[str, Any] = vars(attack) | {"restarts": 1}  # FGSM's own arguments differ, so not `replace`
    return PGD(**settings)
