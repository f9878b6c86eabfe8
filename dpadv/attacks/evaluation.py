"""Accuracy under attack."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dpadv.attacks.functions import Function, Model, as_module
from dpadv.attacks.losses import binary_cross_entropy, kl_divergence, squared_error
from dpadv.attacks.objective import is_users, task_asked_by
from dpadv.attacks.pgd import PGD
from dpadv.attacks.targets import Reading, as_tensor, is_right
from dpadv.attacks.victim import as_victim, input_dtype
from dpadv.gradients.batching import pieces
from dpadv.privacy.randomness import Secrets, devices_of, secret_rng, subkey
from dpadv.replay import Replayed
from dpadv_kernels import stream_state

Attack = Callable[[nn.Module, Tensor, Tensor], Tensor]

SAMPLE_ROWS = 8  # inputs that the model is run on to see what its outputs are


def survives(
    model: Model,
    x: Any,
    y: Any,
    attack: Attack | None,
    *,
    batch_size: int | None = None,
    key: bytes | None = None,
) -> Tensor:
    """For each example, whether the model is right on it as it is, and after every restart of `attack`.

    Args:
        model, y: a classifier and its labels, in any of the forms in docs/attacks.md. With several labels for an
            example, all must be right.
        x: floats, or uint8 in 0 to 255, on any device.
        attack: a `PGD`, any function (model, x, y) that returns adversarial inputs, or None.
        batch_size: how many examples are on the model's device at once.
        key: 32 bytes, which make the random starts repeatable.

    Autocast is off, and the model is left as it was. The result is on the CPU.

    >>> survives(lambda x: x - 0.5, torch.tensor([[0.1], [0.45]]), [0, 0], PGD(0.1, 0.05, 5))
    tensor([ True, False])
    """
    module, x, y = as_module(model), as_tensor(x, "inputs").detach(), as_tensor(y).detach()
    if x.shape[:1] != y.shape[:1]:
        raise ValueError(f"The inputs are {list(x.shape)} and the labels {list(y.shape)}: each input needs one.")
    if not len(x):
        return torch.ones(0, dtype=torch.bool)
    device, key = device_of(module, x.device), key or Secrets().key("evaluation")
    ids = x.dtype != torch.uint8 and any(
        isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules()
    )

    def read(rows: Tensor) -> tuple[Tensor, Tensor]:
        inputs = x[rows].to(device)
        if not inputs.is_floating_point() and not (ids and attack is None):
            inputs = inputs / (255 if x.dtype == torch.uint8 else 1)
        if inputs.dtype == torch.float64:
            inputs = inputs.to(input_dtype(module, inputs.dtype))
        return inputs, y[rows].to(device)

    with torch.inference_mode(False), as_victim(module) as victim, torch.no_grad():
        sample, _ = read(torch.arange(min(len(x), SAMPLE_ROWS)))
        with secret_rng(key, device), torch.autocast(device.type, enabled=False):
            asked = task_asked_by(getattr(attack, "loss", None))
            reading = Reading.of(victim, sample, y, asked if asked == "binary" else None)
    reading.require_hard(y)
    return survivors(module, read, len(x), attack, batch_size or 1024, key, reading=reading)


def survivors(
    model: nn.Module,
    read: Callable[[Tensor], tuple[Tensor, Tensor]],
    count: int,
    attack: Attack | None,
    batch_size: int,
    key: bytes,
    replay: bool = False,
    reading: Reading | None = None,
) -> Tensor:
    """`survives` for `count` examples, of which `read(rows)` gives the inputs and labels on the model's device.

    With no `reading`, the labels are class numbers.
    """
    attack = suited(attack, reading) if attack is not None and reading else attack
    # Restarts run one by one, each on the examples that are left. Any other attack is called whole.
    stock = isinstance(attack, PGD) and (type(attack).__call__, type(attack).perturb) == (PGD.__call__, PGD.perturb)
    once, attempts = None, int(attack is not None)
    if stock and isinstance(attack, PGD):
        once, attempts = attack.replace(restarts=1), attack.restarts
    with torch.inference_mode(False), as_victim(model) as victim, torch.no_grad():
        alive, devices = torch.ones(count, dtype=torch.bool), devices_of(model)

        def predict(x: Tensor) -> Tensor:
            parts = (victim(victim.laid_out(x[rows])) for rows in pieces(victim.model, x))
            return torch.cat([reading.logits(outputs) if reading else outputs.logits for outputs in parts])

        def attack_and_predict(x: Tensor, y: Tensor, starts: Tensor) -> Tensor:
            assert once is not None
            return predict(once.perturb(model, x, y, starts))

        clean = Replayed(predict, model) if replay else predict
        attacked = Replayed(attack_and_predict, model) if replay else attack_and_predict

        def logits_under(attack: Attack, x: Tensor, y: Tensor, key: bytes) -> Tensor:
            targets = targets_for(attack, reading, model, x, y) if reading else y
            if once is None:
                return predict(run_attack(attack, model, x, targets, key))
            once.check_inside(x)
            return attacked(x, targets, stream_state(subkey(key, "start"), x.device))

        for attempt in range(1 + attempts):
            for rows in alive.nonzero()[:, 0].split(batch_size) if alive.any() else ():
                (x, y), own_key = read(rows), subkey(key, "rows", int(rows[0]), attempt)
                with secret_rng(own_key, x.device, *devices), torch.autocast(x.device.type, enabled=False):
                    logits = logits_under(attack, x, y, own_key) if attack is not None and attempt else clean(x)
                alive[rows] = is_right(logits, (reading.labels(y) if reading else y).to(logits.device)).cpu()
    return alive


def robust_accuracy(
    model: Model,
    x: Any,
    y: Any,
    attack: Attack | None,
    *,
    batch_size: int | None = None,
    key: bytes | None = None,
) -> float:
    """The share of examples that `survives` finds, from the same arguments. With no attack it is the clean accuracy.

    >>> robust_accuracy(lambda x: x - 0.5, torch.tensor([[0.1], [0.45]]), [0, 0], PGD(0.1, 0.05, 5))
    0.5
    """
    if not len(x):
        raise ValueError("There are no examples, so there is no accuracy to report.")
    return survives(model, x, y, attack, batch_size=batch_size, key=key).double().mean().item()


def suited(attack: Attack, reading: Reading) -> Attack:
    """The attack with the loss of the whole data set's task, which one row's target may not show."""
    if not isinstance(attack, PGD) or attack.loss is not None or reading.task == "classes":
        return attack
    return attack.replace(loss=squared_error if reading.task == "regression" else binary_cross_entropy)


def targets_for(attack: Attack, reading: Reading, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """What the attack's loss takes: the labels as they are judged, as the user gave them, or the clean outputs."""
    loss = attack.loss if isinstance(attack, PGD) else None
    if loss is kl_divergence:
        with as_victim(model) as victim, torch.no_grad():
            return victim(x).raw
    return y if is_users(loss) and not reading.aligned(y).numbered else reading.labels(y)


def run_attack(attack: Attack, model: nn.Module, x: Tensor, y: Tensor, key: bytes | None = None) -> Tensor:
    """Call any attack. One that is not ours may need grad mode, and may write to its inputs."""
    keyed = key is not None and isinstance(attack, PGD) and "key" in inspect.signature(attack).parameters
    with torch.enable_grad():
        return attack(model, x.clone(), y, **({"key": key} if keyed else {})).detach()


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    """Where the model takes its inputs. A function that uses several devices, or none, takes them where they are."""
    devices = devices_of(model)
    return default if not devices or (isinstance(model, Function) and len(devices) > 1) else devices[0]
