"""Accuracy under FGSM, PGD and AutoAttack, and against the radius."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpadv.attacks import FGSM, PGD, survives
from dpadv.audit.autoattack import attack_names, survives_autoattack, why_not
from dpadv.audit.cache import NO_CACHE, Cache
from dpadv.audit.intervals import Estimate, proportion, share_true
from dpadv.audit.records import BatchWork, Records, as_records, map_batches, predict
from dpadv.training.evaluation import PUBLIC_KEY

CURVE_SCALES = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0)
CURVE_IMAGES = 500
# AutoAttack takes a few points off most PGD figures. Masking is a loss of half the figure: two points at the
# least, and ten points always suffice.
MASKING_SHARE = 0.5
MASKING_GAPS = (0.02, 0.10)


@dataclass(frozen=True)
class CurvePoint:
    radius: float
    accuracy: Estimate


@dataclass(frozen=True)
class AutoAttackResult:
    """`pgd` is on the same images as `accuracy`, so the two can be compared."""

    images: int
    attacks: list[str]
    accuracy: Estimate
    pgd: Estimate
    gradient_masking: bool


@dataclass(frozen=True)
class Robustness:
    attack: dict[str, Any]
    images: int
    clean: Estimate
    fgsm: Estimate
    pgd: Estimate
    curve_images: int
    curve: list[CurvePoint]
    autoattack: AutoAttackResult | None
    autoattack_skipped: str | None


def audit_robustness(
    model: nn.Module,
    test: Any,
    attack: PGD,
    *,
    autoattack: int = 100,
    max_records: int | None = None,
    cache: Cache = NO_CACHE,
) -> Robustness:
    """Measure accuracy on `test` (in any form that `audit_membership` takes) within the attack's radius.

    AutoAttack runs on `autoattack` of the images. Wherever only some are used, they are a fixed random draw.
    """
    if autoattack < 0 or (max_records is not None and max_records < 1):
        raise ValueError(f"Got autoattack={autoattack} and max_records={max_records}. Give numbers of test images.")
    if not isinstance(attack, PGD) or isinstance(attack, FGSM):
        raise ValueError(f"The attack is a {type(attack).__name__}. Give a PGD: FGSM at its radius is run as well.")
    records = shuffled(as_records(test, "test records"), max_records)
    cache = cache.within("robustness", attack, len(records))
    logits = predict(model, records)
    clean = logits.argmax(axis=1) == records.labels

    def survivors(name: str, check: BatchWork, alive: np.ndarray) -> np.ndarray:
        """Which of the first len(alive) images are alive and pass the check."""
        rows, result = np.flatnonzero(alive), alive.copy()
        if len(rows):
            result[rows] = map_batches(check, model, records.subset(rows), cache.within(name, rows.tobytes()))
        return result

    fgsm = survivors("fgsm", partial(_survives, FGSM(attack.radius, attack.norm, attack.bounds)), clean)
    pgd = survivors("pgd", partial(_survives, attack), clean)

    alive = clean[:CURVE_IMAGES]
    curve = [CurvePoint(0.0, share_true(alive))]
    for scale in CURVE_SCALES:
        # The balls are nested: an image that fell at a smaller radius has fallen at this one too.
        if scale == 1:
            alive = alive & pgd[:CURVE_IMAGES]
        else:
            scaled = replace(attack, radius=attack.radius * scale, step_size=attack.step_size * scale, restarts=1)
            alive = survivors(f"curve {scale}", partial(_survives, scaled), alive)
        curve.append(CurvePoint(attack.radius * scale, share_true(alive)))

    example, num_classes, auto = records.read(torch.tensor([0])), logits.shape[1], None
    skipped = why_not(example, attack.bounds) if autoattack else "no images were given to it (--autoattack)"
    if not skipped:
        check = partial(survives_autoattack, radius=attack.radius, norm=attack.norm, num_classes=num_classes)
        alive, under_pgd = survivors("autoattack", check, clean[:autoattack]), pgd[:autoattack]
        auto = AutoAttackResult(
            images=len(alive),
            attacks=attack_names(num_classes, attack.norm, min(example.shape[2:])),
            accuracy=share_true(alive),
            pgd=share_true(under_pgd),
            gradient_masking=masks_gradients(under_pgd, alive),
        )

    return Robustness(
        attack={name: getattr(attack, name) for name in ("norm", "radius", "step_size", "steps", "restarts")},
        images=len(records),
        clean=share_true(clean),
        fgsm=share_true(fgsm),
        pgd=share_true(pgd),
        curve_images=min(len(records), CURVE_IMAGES),
        curve=curve,
        autoattack=auto,
        autoattack_skipped=skipped,
    )


def masks_gradients(survives_pgd: np.ndarray, survives_auto: np.ndarray) -> bool:
    """Whether AutoAttack falls well below PGD on the same images, by more than their sampling explains."""
    fallen = np.count_nonzero(survives_pgd) - np.count_nonzero(survives_auto)
    gap = proportion(max(0, int(fallen)), len(survives_pgd)).low
    return bool(gap > np.clip(MASKING_SHARE * survives_pgd.mean(), *MASKING_GAPS))


def shuffled(records: Records, limit: int | None) -> Records:
    """Test sets are often sorted by class, so their first images are no sample of them."""
    return records.subset(np.random.default_rng(0).permutation(len(records))[:limit])


def _survives(attack: PGD, model: nn.Module, images: Tensor, labels: Tensor) -> np.ndarray:
    # The test set is public, so the starts may be too, and the figure is then the same on every run.
    return survives(model, images, labels, attack, key=PUBLIC_KEY).numpy(force=True)
