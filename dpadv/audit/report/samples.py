"""Test images beside their adversarial versions, ready for the page."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor, nn

from dpadv.attacks import PGD
from dpadv.audit.records import as_records, checked_logits, in_float32, reading_of
from dpadv.audit.robustness import shuffled
from dpadv.data import Split
from dpadv.training.evaluation import PUBLIC_KEY

SAMPLES = 8
MAX_SIDE = 256


def sample_images(model: nn.Module, test: Split, attack: PGD, classes: Sequence[str]) -> list[dict[str, Any]]:
    """A fixed random draw, not a selection of the attack's successes."""
    samples, records = [], shuffled(as_records(test, "test records"), SAMPLES)
    reading = reading_of(model, records)
    with in_float32(model) as exact:
        for images, labels in records.batches(exact):
            versions = {"clean": images, "adversarial": attack(exact, images, labels, key=PUBLIC_KEY)}
            guesses = {kind: checked_logits(exact, x, reading).argmax(dim=1).tolist() for kind, x in versions.items()}
            for row, label in enumerate(labels.tolist()):
                shown = {
                    kind: {
                        "image": _png(x[row]),
                        "prediction": classes[guesses[kind][row]],
                        "right": guesses[kind][row] == label,
                    }
                    for kind, x in versions.items()
                }
                samples.append({"label": classes[label], **shown})
    return samples


def _png(image: Tensor) -> str:
    channels = image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)
    picture, png = Image.fromarray(channels.mul(255).round().byte().permute(1, 2, 0).numpy(force=True)), io.BytesIO()
    picture.thumbnail((MAX_SIDE, MAX_SIDE))
    picture.save(png, format="PNG")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
