"""Tables 1 and 3 to 5 of "Differentially Private and Adversarially Robust Machine Learning: An Empirical Evaluation".

Quoted in a study's report for comparison; nothing is computed from them.
"""

_COLUMNS = ("clean_accuracy", "robust_accuracy", "attack_accuracy", "attack_precision", "attack_recall", "attack_f1")
_PERCENTAGES: dict[str, dict[str, tuple[float | None, ...]]] = {
    "mnist": {
        "none": (None, None, 50.80, 50.41, 98.94, 66.79),
        "adv": (99.11, 94.59, 51.73, 50.92, 95.50, 66.43),
        "dp": (94.67, None, 50.01, 50.00, 99.93, 66.65),
        "dp-adv": (94.70, 73.15, 50.37, 50.53, 34.90, 41.29),
    },
    "fashion-mnist": {
        "none": (None, None, 54.87, 52.63, 96.66, 68.15),
        "adv": (85.72, 76.71, 50.87, 50.66, 66.56, 57.53),
        "dp": (81.85, None, 50.58, 50.54, 61.43, 55.46),
        "dp-adv": (72.50, 46.99, 50.53, 50.31, 72.89, 59.53),
    },
    "cifar10": {
        "none": (None, None, 72.19, 65.05, 95.91, 77.52),
        "adv": (65.97, 33.69, 77.74, 75.26, 82.66, 78.79),
        "dp": (54.62, None, 50.23, 50.19, 62.51, 55.67),
        "dp-adv": (43.08, 24.37, 50.08, 51.91, 99.10, 68.13),
    },
}


def published_figures(data: str | None) -> dict[str, dict[str, float | None]]:
    """The paper's figures by strategy, as fractions. Empty for data that it did not use."""
    return {
        strategy: {name: value and round(value / 100, 4) for name, value in zip(_COLUMNS, row, strict=True)}
        for strategy, row in _PERCENTAGES.get(data or "", {}).items()
    }
