"""What a run's guarantee means, in plain words."""

import math
from typing import Any

from dpadv.privacy.accounting import round_up


def privacy_statement(figures: dict[str, Any]) -> list[str]:
    """Paragraphs made from the public figures of run.json alone."""
    epsilon, delta, count = figures["epsilon"], figures["delta"], figures["num_records"]
    label_epsilon = figures["recipe"]["label_epsilon"]
    earlier = figures.get("earlier_steps")
    if earlier and epsilon is None and (figures["noise_multiplier"] is not None or label_epsilon is not None):
        return [
            "This model has no privacy guarantee. It started from weights that dpadv had trained before, and this "
            "run's noise does not hide what they had learnt. If none of the people in this data were in that "
            "training's, repeat the command with --resume --pretrained-on-others."
        ]
    paragraphs = []
    if epsilon is not None:
        paragraphs.append(
            f"This model is differentially private with ε = {rounded_up(epsilon)} and δ = {delta:g}. Adding or "
            "removing one training record changes the chance of anything that the weights could show by at most a "
            "factor of e^ε, plus δ. A person with several records is protected less."
        )
        if earlier:
            paragraphs.append(
                f"That ε is the total of this run and of the {sum(steps for _, _, steps in earlier):,} private steps "
                "that went into its starting weights, which are taken to have been on the same people's records. "
                "Any seed that they were given must stay secret."
            )
        if delta * count >= 1:
            paragraphs.append(
                f"Warning: δ = {delta:g} is not below 1/N = {1 / count:.2g}. A method that published about "
                f"{delta * count:.0f} of the records outright would meet it. Use a smaller δ for sensitive data."
            )
    elif label_epsilon is None:
        return ["This model was trained without differential privacy. Its weights can reveal training records."]
    if label_epsilon is not None and not earlier:
        paragraphs.append(
            f"Each training label was randomized once, with ε = {label_epsilon:g}. That protects labels only"
            + (": the weights can reveal the images, and who was in the data." if epsilon is None else ".")
        )
    if figures.get("pretrained_on_others"):
        paragraphs.append(
            "The starting weights were stated to come from other people's records (pretrained_on_others), so their "
            "training is not counted. The guarantee holds only if that is so, and does not protect those people."
        )
    if figures["seeded"]:
        paragraphs.append(
            "The run was given a seed, so the guarantee holds only while that seed stays secret and cannot be "
            "guessed. A small number can be. Train without a seed for a model that you will release."
        )
    paragraphs.append(
        "The guarantee covers model.safetensors and run.json. It does not cover confidential/, other runs on the same "
        "records, or settings tuned on them. The number of records, the image shape, the list of classes, the test "
        "set, and any starting weights that carry no record of training by dpadv count as public."
    )
    return paragraphs


def rounded_up(epsilon: float) -> str:
    """Three decimals, never below the true value."""
    return f"{round_up(math.ceil(round(epsilon * 1000, 6)) / 1000):g}"
