"""One-run canary audits: of the clipping and noise alone, and of a whole training run."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from dpadv.audit.bounds import Bound, bound_from_scores
from dpadv.audit.cache import NO_CACHE, Cache
from dpadv.audit.intervals import CONFIDENCE
from dpadv.audit.options import MAX_GRADIENT_CANARIES
from dpadv.audit.records import as_records, predict
from dpadv.audit.scores import true_label_log_odds
from dpadv.data import Data, Split
from dpadv.gradients import ExampleGradients
from dpadv.privacy.accounting import compute_epsilon
from dpadv.privacy.clipping import Clipping
from dpadv.privacy.mechanism import Mechanism
from dpadv.privacy.randomness import Secrets, secret_uniforms
from dpadv.privacy.sampling import poisson_sample

# A canary's gradient is this many times the clipping norm, so it stands far out of the noise unless it is clipped.
OVERSIZE = 1000.0
MAX_STEPS = 100_000
PHYSICAL_BATCH = 256
# Input canaries are this many squares a side: coarse enough to survive cropping and pooling.
PATTERN_SIDE = 8
# More canaries than this share of the training set would no longer be the run under audit.
MAX_CANARY_SHARE = 0.25


@dataclass(frozen=True)
class CanaryAudit:
    """`promised_epsilon` is the promise for exactly what was `tested`; None if that was not private."""

    bound: Bound
    promised_epsilon: float | None
    refuted: bool
    tested: str


def audit_gradient_canaries(
    *,
    noise_multiplier: float,
    sample_rate: float,
    steps: int,
    delta: float,
    clipping: Clipping,
    expected_batch_size: float,
    claimed_epsilon: float | None = None,
    canaries: int = 2000,
    confidence: float = CONFIDENCE,
    device: torch.device | str = "cpu",
    seed: int | None = None,
    cache: Cache = NO_CACHE,
) -> CanaryAudit:
    """Put canary gradients through the sampling, clipping, noise and update that training uses.

    Canary i pushes on weight i alone, and nothing else does, which is the easiest case for an attacker: its
    score is how far that weight has moved by the end. No model or data is involved. The bound is held against
    `claimed_epsilon`, by default the accountant's.
    """
    if not 2 <= canaries <= MAX_GRADIENT_CANARIES:
        raise ValueError(f"Got {canaries} gradient canaries. Give from 2 to {MAX_GRADIENT_CANARIES:,}.")
    steps_run = min(steps, MAX_STEPS)
    if claimed_epsilon is None or steps_run < steps:
        claimed_epsilon = compute_epsilon(
            noise_multiplier=noise_multiplier, sample_rate=sample_rate, steps=steps_run, delta=delta
        )
    secrets = Secrets(seed, "gradient canaries")
    included = _fair_coins(secrets, canaries)
    norms = np.atleast_1d(clipping.max_grad_norm).tolist()  # One weight tensor for each bound of per-layer clipping.

    def distances_moved() -> np.ndarray:
        present = torch.from_numpy(np.flatnonzero(included))
        weights = {nn.Parameter(torch.zeros(canaries, device=device)): norm for norm in norms}
        mechanism = Mechanism(
            torch.optim.SGD(list(weights), lr=1.0),
            noise_multiplier=noise_multiplier,
            clipping=clipping,
            expected_batch_size=expected_batch_size,
        )
        for step in range(steps_run):
            sampled = present[poisson_sample(secrets.key("sample", step), len(present), sample_rate)].to(device)
            for start in range(0, len(sampled), PHYSICAL_BATCH):
                rows = sampled[start : start + PHYSICAL_BATCH, None]
                spikes = torch.zeros(len(rows), canaries, device=device).scatter_(1, rows, OVERSIZE)
                mechanism.add(ExampleGradients.from_dense({weight: spikes * norm for weight, norm in weights.items()}))
            mechanism.step(secrets.key("noise", step))
        return -np.sum([weight.numpy(force=True) * norm for weight, norm in weights.items()], axis=0)

    settings = noise_multiplier, sample_rate, steps_run, clipping, expected_batch_size, str(device), included.tobytes()
    moved = cache.within(*settings).array("gradient canaries", distances_moved)
    length = f"{steps:,} steps" if steps_run == steps else f"the first {steps_run:,} of {steps:,} steps"
    tested = (
        f"The Poisson sampling, clipping, noise and SGD update, on {torch.device(device).type}, with the run's "
        f"σ = {noise_multiplier:.4g}, sample rate {sample_rate:.4g} and {length}. Each canary is a gradient of "
        f"{OVERSIZE:g} times the clipping norm. The model, its data and its own gradients were not involved."
    )
    return _against(claimed_epsilon, bound_from_scores(moved, included, delta, confidence), tested)


def input_canary_count(data: Data, wanted: int) -> int:
    count = min(wanted, int(MAX_CANARY_SHARE * len(data.train)))
    return count if count >= 2 else 0


def audit_input_canaries(
    train: Callable[[Split], tuple[nn.Module, float | None]],
    data: Data,
    *,
    canaries: int,
    delta: float,
    confidence: float = CONFIDENCE,
    seed: int | None = None,
) -> CanaryAudit:
    """Train once more with random patterns added under random labels, and guess from the model which were.

    `train` gets the canaries to add, and returns the model and its promised ε. A model can only know such a
    label by heart, so a canary's score is how much the model believes it.
    """
    secrets, (channels, height, width) = Secrets(seed, "input canaries"), data.shape
    rng = np.random.default_rng(list(secrets.key("patterns")))
    squares = 255 * rng.integers(2, size=(canaries, PATTERN_SIDE, PATTERN_SIDE, channels), dtype=np.uint8)
    rows, columns = (np.arange(side) * PATTERN_SIDE // side for side in (height, width))
    patterns = Split.of(squares[:, rows][:, :, columns], rng.integers(len(data.classes), size=canaries))
    included = _fair_coins(secrets, canaries)
    model, promised = train(patterns.subset(torch.from_numpy(np.flatnonzero(included))))

    records = as_records(patterns, "canaries")
    belief = true_label_log_odds(predict(model, records), records.labels)
    tested = (
        "A fresh run of the whole recipe on the training set plus random patterns with random labels, judged by "
        "its final model alone. This tests the way of training, not the released weights."
    )
    return _against(promised, bound_from_scores(belief, included, delta, confidence), tested)


def _fair_coins(secrets: Secrets, count: int) -> np.ndarray:
    return secret_uniforms(secrets.key("coins"), count) < 0.5


def _against(promised: float | None, bound: Bound, tested: str) -> CanaryAudit:
    return CanaryAudit(bound, promised, promised is not None and bound.epsilon > promised, tested)
