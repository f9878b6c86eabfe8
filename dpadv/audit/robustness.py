"""Accuracy under FGSM, PGD and AutoAttack, and against the radius."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpadv.attacks import FGSM, PGD
from dpadv.attacks.evaluation import survivors
from dpadv.attacks.functions import Model
from dpadv.attacks.objective import task_asked_by
from dpadv.attacks.region import Bound
from dpadv.attacks.targets import Reading, is_right
from dpadv.audit.autoattack import attack_names, survives_autoattack, why_not
from dpadv.audit.cache import NO_CACHE, Cache
from dpadv.audit.intervals import Estimate, proportion, share_true
from dpadv.audit.records import BatchWork, Records, as_records, map_batches, predict, reading_of
from dpadv.training.evaluation import PUBLIC_KEY

CURVE_SCALES = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0)
CURVE_IMAGES = 500
# AutoAttack takes a few points off most PGD figures. Masking is a loss of half the figure: two points at the
# least, and ten points always suffice.
MASKING_SHARE = 0.5
MASKING_GAPS = (0.02, 0.10)


@dataclass(frozen=True)
class CurvePoint:
    radius: float | list[float]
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
    model: Model,
    test: Any,
    attack: PGD,
    *,
    autoattack: int = 100,
    max_records: int | None = None,
    cache: Cache = NO_CACHE,
) -> Robustness:
    """Measure a classifier's accuracy within the attack's radius, and at smaller and larger radii.

    Args:
        model, test: in any form that `audit_membership` takes. With several labels for a record, all must be right.
        attack: a `PGD` or a subclass. FGSM is run too, with its radius, bounds and loss. Given an `FGSM`, the
            PGD beside it takes ten steps of a quarter of the radius.
        autoattack: how many of the images AutoAttack runs on.
        max_records: attack at most this many. Wherever only some are used, they are a fixed random draw.
        cache: for `audit_run`, which ties it to one model, recipe and data set.

    A record counts only if the model is right on it when clean and after every restart.

    >>> test = torch.tensor([[0.1], [0.45]]), [0, 0]
    >>> audit_robustness(lambda x: x - 0.5, test, PGD(0.1, 0.05, 5)).pgd.value
    0.5
    """
    if autoattack < 0 or (max_records is not None and max_records < 1):
        raise ValueError(f"Got autoattack={autoattack} and max_records={max_records}. Give numbers of test images.")
    if not isinstance(attack, PGD):
        raise ValueError(f"The attack is a {type(attack).__name__}. Give a PGD: FGSM at its radius is run as well.")
    if isinstance(attack, FGSM):  # one step alone would overstate robustness
        attack = PGD(
            attack.radius, attack.radius / 4, 10, attack.norm, attack.bounds, attack.restarts, loss=attack.loss
        )
    records = shuffled(as_records(test, "test records"), max_records)
    cache = cache.within("robustness", attack, len(records))
    reading = reading_of(model, records, asked="binary" if task_asked_by(attack.loss) == "binary" else None)
    reading.require_hard(given := torch.from_numpy(records.labels))
    logits, labels = predict(model, records, reading=reading), reading.labels(given)
    clean = is_right(torch.from_numpy(logits), labels).numpy()

    def under(attack: PGD) -> BatchWork:
        return partial(_survives, reading, attack)

    def passing(name: str, check: BatchWork, alive: np.ndarray) -> np.ndarray:
        """Which of the first len(alive) images are alive and pass the check."""
        rows, result = np.flatnonzero(alive), alive.copy()
        if len(rows):
            result[rows] = map_batches(check, model, records.subset(rows), cache.within(name, rows.tobytes()))
        return result

    fgsm = passing("fgsm", under(FGSM(attack.radius, attack.norm, attack.bounds, loss=attack.loss)), clean)
    pgd = passing("pgd", under(attack), clean)

    alive = clean[:CURVE_IMAGES]
    curve = [CurvePoint(_plain(attack.radius * 0.0), share_true(alive))]
    for scale in CURVE_SCALES:
        # The balls are nested: an image that fell at a smaller radius has fallen at this one too.
        if scale == 1:
            alive = alive & pgd[:CURVE_IMAGES]
        else:
            scaled = attack.replace(radius=attack.radius * scale, step_size=attack.step_size * scale, restarts=1)
            alive = passing(f"curve {scale}", under(scaled), alive)
        curve.append(CurvePoint(_plain(attack.radius * scale), share_true(alive)))

    example, num_classes, auto = records.read(torch.tensor([0])), logits.shape[1], None
    skipped = why_not(example, attack, labels) if autoattack else "no images were given to it (--autoattack)"
    if not skipped:
        radius = torch.as_tensor(attack.radius, dtype=torch.float64).max().item()
        check = partial(survives_autoattack, reading=reading, radius=radius, norm=attack.norm, num_classes=num_classes)
        alive, under_pgd = passing("autoattack", check, clean[:autoattack]), pgd[:autoattack]
        auto = AutoAttackResult(
            images=len(alive),
            attacks=attack_names(num_classes, attack.norm, min(example.shape[2:])),
            accuracy=share_true(alive),
            pgd=share_true(under_pgd),
            gradient_masking=masks_gradients(under_pgd, alive),
        )

    return Robustness(
        attack={name: _plain(getattr(attack, name)) for name in ("norm", "radius", "step_size", "steps", "restarts")},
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


def _survives(reading: Reading, attack: PGD, model: nn.Module, images: Tensor, labels: Tensor) -> np.ndarray:
    def read(rows: Tensor) -> tuple[Tensor, Tensor]:
        return images[rows], labels[rows]

    # The test set is public, so the starts may be too, and the figure is then the same on every run.
    return survivors(model, read, len(images), attack, len(images), PUBLIC_KEY, reading=reading).numpy()


def _plain(setting: Bound) -> Any:
    """A setting as JSON can hold it."""
    return setting.squeeze().tolist() if isinstance(setting, Tensor) else setting
