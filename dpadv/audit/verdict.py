"""The audit in plain words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from scipy import special

from dpadv.audit.canaries import CanaryAudit
from dpadv.audit.intervals import Estimate
from dpadv.audit.membership import Membership
from dpadv.audit.robustness import Robustness
from dpadv.audit.thresholds import MIN_PAIRS
from dpadv.training.statement import rounded_up

ATTACK_NAMES = {
    "confidence": "Confidence",
    "loss": "Loss",
    "modified_entropy": "Modified entropy",
    "adversarial_confidence": "Confidence under PGD",
    "adversarial_loss": "Loss under PGD",
    "lira": "LiRA",
    "rmia": "RMIA",
}


@dataclass(frozen=True)
class Finding:
    tone: Literal["good", "bad", "open", "plain"]
    headline: str
    detail: str


@dataclass(frozen=True)
class Verdict:
    """None means not promised, not run, or not enough data; the findings say which."""

    epsilon: float | None
    delta: float | None
    epsilon_lower_bound: float | None
    promise_refuted: bool
    strongest_attack: str | None
    attack_accuracy: Estimate | None
    leak_detected: bool | None
    clean_accuracy: Estimate
    robust_accuracy: Estimate
    autoattack_accuracy: Estimate | None
    gradient_masking: bool | None
    findings: list[Finding]


def judge(
    membership: Membership,
    robustness: Robustness,
    canaries: Mapping[str, CanaryAudit],
    *,
    epsilon: float | None,
    delta: float | None,
    label_epsilon: float | None = None,
    earlier_training: bool = False,
) -> Verdict:
    auto = robustness.autoattack
    return Verdict(
        epsilon=epsilon,
        delta=delta,
        epsilon_lower_bound=max((audit.bound.epsilon for audit in canaries.values()), default=None),
        promise_refuted=any(audit.refuted for audit in canaries.values()),
        strongest_attack=membership.strongest,
        attack_accuracy=membership.accuracy,
        leak_detected=membership.leak_detected,
        clean_accuracy=robustness.clean,
        robust_accuracy=robustness.pgd,
        autoattack_accuracy=auto.accuracy if auto else None,
        gradient_masking=auto.gradient_masking if auto else None,
        findings=[
            _on_the_promise(canaries, epsilon, delta, label_epsilon, earlier_training),
            _on_membership(membership, epsilon, delta),
            _on_robustness(robustness),
        ],
    )


def _on_the_promise(
    canaries: Mapping[str, CanaryAudit],
    epsilon: float | None,
    delta: float | None,
    label_epsilon: float | None,
    earlier_training: bool,
) -> Finding:
    for kind, audit in canaries.items():
        if audit.refuted:
            return Finding(
                "bad",
                "The privacy promise is broken.",
                f"The {kind} canaries show ε ≥ {audit.bound.epsilon:.3g}, where {audit.promised_epsilon:.3g} was "
                "promised. Do not release this model.",
            )
    bound = max((audit.bound.epsilon for audit in canaries.values()), default=None)
    measured = "No canary audit was run." if bound is None else f"Canaries show ε ≥ {bound:.3g}."
    if epsilon is None and earlier_training and (delta is not None or label_epsilon is not None):
        return Finding(
            "bad",
            "No privacy promise holds.",
            "The run started from weights that dpadv had trained before, and its noise does not hide what they had "
            "learnt. Train from other weights or, if that was on other people's records, repeat the training command "
            "with --resume --pretrained-on-others.",
        )
    if epsilon is None:
        labels = f"Randomized response at ε = {label_epsilon:.3g} protects the labels only. " if label_epsilon else ""
        return Finding("open", "No privacy was promised for the training records.", labels + measured)
    if earlier_training:
        measured += (
            " The promise is the total with the training behind the starting weights, which canaries cannot test."
        )
    promise = f"The promise of ε = {rounded_up(epsilon)} at δ = {delta:.3g}"
    if all(audit.bound.ceiling <= (audit.promised_epsilon or 0) for audit in canaries.values()):
        ceiling = max((audit.bound.ceiling for audit in canaries.values()), default=None)
        blind = (
            ""
            if ceiling is None
            else f" With this δ and this many canaries, no result could show more than {ceiling:.3g}."
        )
        return Finding("open", f"{promise} was not put to the test.", measured + blind)
    return Finding(
        "good", f"{promise} stood up to the audit.", f"{measured} An audit can refute a promise, not prove it."
    )


def _on_membership(membership: Membership, epsilon: float | None, delta: float | None) -> Finding:
    strongest, accuracy = membership.strongest, membership.accuracy
    if strongest is None or accuracy is None:
        return Finding(
            "open",
            "Not enough data for membership inference.",
            f"It takes {MIN_PAIRS} training records and as many test records of the same classes.",
        )
    detail = (
        f"The strongest attack ({ATTACK_NAMES[strongest]}) is right {accuracy.value:.1%} of the time "
        f"(95% interval {accuracy.low:.1%} to {accuracy.high:.1%}), where guessing gives 50%."
    )
    if areas := {name: auc.value for name in membership.above_chance if (auc := membership.attacks[name].auc)}:
        best = max(areas, key=areas.__getitem__)
        detail += f" Over all records, {ATTACK_NAMES[best]} has an AUC of {areas[best]:.1%}, more than luck explains."
    if not membership.leak_detected:
        return Finding("good", "No membership leak was detected.", detail)
    if epsilon is not None and delta is not None:
        allowed = 1 - (1 - delta) * special.expit(-epsilon)
        detail += f" The promised ε allows an attack up to {allowed:.1%} accuracy."
        if accuracy.low <= allowed:
            return Finding("open", "Some membership leakage is measurable, within the promise.", detail)
    return Finding("bad", "The model leaks who was in its training set.", detail)


def _on_robustness(robustness: Robustness) -> Finding:
    headline = (
        f"Accuracy is {robustness.clean.value:.1%} on clean images and {robustness.pgd.value:.1%} "
        f"under PGD at radius {robustness.attack['radius']:.3g}."
    )
    auto = robustness.autoattack
    if auto is None:
        detail = f"That may be too high, since AutoAttack was not run: {robustness.autoattack_skipped}."
        return Finding("open", headline, detail)
    detail = f"On {auto.images:,} images, AutoAttack leaves {auto.accuracy.value:.1%} and PGD {auto.pgd.value:.1%}."
    if auto.gradient_masking:
        return Finding("bad", "Gradient masking: the PGD figure overstates robustness.", f"{detail} {headline}")
    return Finding("plain", headline, detail)
