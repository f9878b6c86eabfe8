"""What a seeded run's noise keys are bound to, so that two runs never put the same noise on different sums.

Their difference would show the sums with no noise at all. A step's sum depends on how that step is carried out, and
through the weights on how every earlier one was, so a key is bound to a digest of the whole history.
"""

import hashlib

import torch

import dpadv
from dpadv.devices import numeric_settings
from dpadv.privacy.mechanism import world


def step_context(
    device: torch.device, precision: torch.dtype | None, replay: bool, batching: object, *settings: object
) -> str:
    """Everything public, besides the seed and the data, that changes a step's sum or how it rounds.

    `precision` is autocast's dtype, `batching` how the batch is cut up, and `settings` whatever else may have changed
    since the run's keys were first derived.
    """
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    software = dpadv.__version__, torch.__version__, numeric_settings(device)
    return repr((chip, software, world()[1], precision, replay, batching, settings))


def extended_history(history: str, *contexts: str) -> str:
    """The digest of the steps so far and one more, given its context on each rank. It holds nothing secret."""
    return hashlib.sha256(repr((history, contexts)).encode()).hexdigest()
