"""What a run's guarantee means, in plain words."""

from typing import Any

from dpadv.training.progress import rounded_up


def privacy_statement(figures: dict[str, Any]) -> list[str]:
    """Paragraphs made from the public figures of run.json alone."""
    epsilon, delta, count = figures["epsilon"], figures["delta"], figures["num_records"]
    label_epsilon = figures["recipe"]["label_epsilon"]
    paragraphs = []
    if epsilon is not None:
        paragraphs.append(
            f"This model is differentially private with ε = {rounded_up(epsilon)} and δ = {delta:g}. Adding or "
            "removing one training record changes the chance of anything that the weights could show by at most a "
            "factor of e^ε, plus δ. A person with several records is protected less."
        )
        if delta * count >= 1:
            paragraphs.append(
                f"Warning: δ = {delta:g} is not below 1/N = {1 / count:.2g}. A method that published about "
                f"{delta * count:.0f} of the records outright would meet it. Use a smaller δ for sensitive data."
            )
    elif label_epsilon is None:
        return ["This model was trained without differential privacy. Its weights can reveal training records."]
    if label_epsilon is not None:
        paragraphs.append(
            f"Each training label was randomized once, with ε = {label_epsilon:g}. That protects labels only"
            + (": the weights can reveal the images, and who was in the data." if epsilon is None else ".")
        )
    if figures["seeded"]:
        paragraphs.append(
            "The run was given a seed, so the guarantee holds only while that seed stays secret and cannot be "
            "guessed. A small number can be. Train without a seed for a model that you will release."
        )
    paragraphs.append(
        "The guarantee covers model.safetensors and run.json. It does not cover confidential/, other runs on the same "
        "records, or settings tuned on them. The number of records, the image shape, the list of classes, the test "
        "set and any starting weights count as public."
    )
    return paragraphs
