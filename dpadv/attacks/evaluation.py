"""Accuracy under attack."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dpadv.attacks.pgd import PGD
from dpadv.attacks.victim import as_victim
from dpadv.gradients.batching import pieces
from dpadv.privacy.randomness import Secrets, devices_of, secret_rng, subkey
from dpadv.replay import Replayed
from dpadv_kernels import stream_state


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
    weight = next(model.parameters(), torch.empty(0, device=x.device))

    def read(rows: Tensor) -> tuple[Tensor, Tensor]:
        return x[rows].to(weight) / (255 if x.dtype == torch.uint8 else 1), y[rows].to(weight.device)

    return survivors(model, read, len(x), attack, batch_size or 1024, key or Secrets().key("evaluation"))


def survivors(
    model: nn.Module,
    read: Callable[[Tensor], tuple[Tensor, Tensor]],
    count: int,
    attack: PGD | None,
    batch_size: int,
    key: bytes,
    replay: bool = False,
) -> Tensor:
    """`survives` for `count` examples, of which `read(rows)` gives the inputs and labels on the model's device."""
    once, devices = attack and _once(attack), devices_of(model)
    alive, kind = torch.ones(count, dtype=torch.bool), devices[0].type if devices else "cpu"
    with torch.inference_mode(False), as_victim(model) as victim, torch.no_grad(), torch.autocast(kind, enabled=False):

        def predict(x: Tensor) -> Tensor:
            return torch.cat([victim(victim.laid_out(x[rows])) for rows in pieces(victim.model, x)])

        def attack_and_predict(x: Tensor, y: Tensor, starts: Tensor) -> Tensor:
            assert once is not None
            return predict(once.perturb(model, x, y, starts))

        clean = Replayed(predict, model) if replay else predict
        attacked = Replayed(attack_and_predict, model) if replay else attack_and_predict
        for attempt in range(1 + attack.restarts if attack else 1):
            # An example that is already lost needs no more attacking.
            for rows in alive.nonzero()[:, 0].split(batch_size) if alive.any() else ():
                (x, y), own_key = read(rows), subkey(key, "rows", int(rows[0]), attempt)
                with secret_rng(own_key, *devices):
                    if attack and attempt:
                        attack.check_inside(x)
                        logits = attacked(x, y, stream_state(subkey(own_key, "start"), x.device))
                    else:
                        logits = clean(x)
                alive[rows] = ((logits.argmax(1) == y) & ~logits.isnan().any(1)).cpu()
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
