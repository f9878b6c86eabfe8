"""Overfit the paper's CNN on part of CIFAR-10 and audit it; then time the scoring of 50,000 records.

Run it as `python bench/overfit_audit.py`. It fails unless the leak is caught, and LiRA or RMIA beats
thresholding at both false-positive rates.
"""

import argparse
import time

import numpy as np
import torch
from torch import nn

from dpadv import Recipe, Trainer, robust_accuracy
from dpadv.audit.classifier import audit_membership
from dpadv.audit.intervals import Estimate
from dpadv.audit.membership import Membership, attack_scores, grade_attacks
from dpadv.audit.retraining import joined
from dpadv.data import Data, Split, load_data

WITH_REFERENCES = ("lira", "rmia")


def audit_overfitted(records: int, epochs: int, references: int) -> Membership:
    cifar = load_data("cifar10")
    members = cifar.train.subset(torch.from_numpy(np.random.default_rng(0).permutation(len(cifar.train))[:records]))
    recipe = Recipe.load(
        "paper", "cifar10", strategy="none", epochs=epochs, batch_size=64, learning_rate=0.02, decay_share=0.3
    )
    seeds = iter(range(references + 1))

    def train(split: Split) -> nn.Module:
        data = Data(split, cifar.test.subset(slice(1)), cifar.classes)
        model = Trainer(recipe, data, seed=next(seeds)).fit().model
        print(f"trained on {len(split):,} records; {time.process_time():.0f} CPU-seconds so far", flush=True)
        return model

    def train_reference(member_rows: np.ndarray, test_rows: np.ndarray) -> nn.Module:
        return train(
            joined(members.subset(torch.from_numpy(member_rows)), cifar.test.subset(torch.from_numpy(test_rows)))
        )

    target = train(members)
    for name, split in (("training", members), ("test", cifar.test)):
        print(
            f"{name} accuracy {robust_accuracy(target, split.images(slice(None)), split.labels, None):.1%}", flush=True
        )
    return audit_membership(
        target, members, cifar.test, train_reference=train_reference, references=references, paper_protocol=True
    )


def time_scoring(count: int = 50_000, classes: int = 10, references: int = 4) -> float:
    """CPU-seconds for all seven attacks, overall and per class, under both protocols. Logits are random."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(classes), count // classes)
    logits, adversarial = rng.normal(size=(2, count, classes)).astype(np.float32)
    halves = rng.random((references // 2, count)) < 0.5
    reference = rng.normal(size=(references, count)), np.concatenate([halves, ~halves])
    started = time.process_time()
    grade_attacks(attack_scores(logits, labels, adversarial, reference), labels, classes, paper_protocol=True)
    return time.process_time() - started


def shown(estimate: Estimate | None) -> str:
    return f"{estimate.value:.2%} ({estimate.low:.2%} to {estimate.high:.2%})" if estimate else "not enough data"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=4000)
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--references", type=int, default=4)
    result = audit_overfitted(**vars(parser.parse_args()))

    print("| Attack | Accuracy | AUC | TPR at 1% FPR | TPR at 0.1% FPR |\n|---|---|---|---|---|")
    for name, attack in result.attacks.items():
        figures = attack.held_out and attack.held_out.accuracy, attack.auc, *attack.tpr_at_fpr.values()
        print(f"| {name} | {' | '.join(map(shown, figures))} |")
    if paper := result.paper_protocol["confidence"].overall:
        print(f"the paper's protocol: {shown(paper.guesses.accuracy)}; with no leakage {shown(paper.without_leakage)}")
    print(f"strongest on the choosing half: {result.strongest}")
    print(f"scoring 50,000 records: {time_scoring():.2f} CPU-seconds; {time.process_time():.0f} in all")

    caught = result.attacks["confidence"].held_out
    if not caught or caught.accuracy.low <= 0.5:
        raise SystemExit("FAILED: the overfitted model was not caught")
    for rate in result.attacks["confidence"].tpr_at_fpr:
        found = {name: tpr for name, attack in result.attacks.items() if (tpr := attack.tpr_at_fpr[rate])}
        calibrated = max((tpr.low for name, tpr in found.items() if name in WITH_REFERENCES), default=0)
        if calibrated <= max((tpr.high for name, tpr in found.items() if name not in WITH_REFERENCES), default=1):
            raise SystemExit(f"FAILED: neither LiRA nor RMIA is clearly above thresholding at FPR {rate}")


if __name__ == "__main__":
    main()
