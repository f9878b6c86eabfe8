"""The keys of one Opacus-style run."""

from __future__ import annotations

import hashlib
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dpadv.privacy.key_context import extended_history
from dpadv.privacy.mechanism import world
from dpadv.privacy.randomness import Secrets, generator_states, subkey


class RunKeys:
    """Fresh from the operating system, or, given a generator, a function of it and of where the run stands.

    `steps`, `origin` and `history` go into checkpoints, so a resumed run draws new keys. None is secret.
    """

    def __init__(self, generator: torch.Generator | None = None, params: Sequence[Tensor] = ()) -> None:
        seed = None
        if generator is not None:
            warnings.warn(
                "With a generator, the privacy guarantee rests on its seed being secret and unguessable.", stacklevel=4
            )
            # The state holds all of the seed, of which the CPU generator's draws depend on 32 bits.
            seed = int.from_bytes(hashlib.sha256(generator.get_state().numpy().tobytes()).digest())
            torch.rand((), generator=generator, device=generator.device)  # so that its next user gets other keys
        self._secrets, self._params = Secrets(seed), params
        self.origin: str | None = None  # a digest of the weights from which the run set out
        self.history = ""
        self.has_drawn = False  # whether a seeded run has used any dropout mask or augmentation
        self._hosts: Any = None
        self.move_to(0)

    @property
    def seeded(self) -> bool:
        return self._secrets.seeded

    def move_to(self, steps: int) -> None:
        self.steps = steps
        self._drawn: Counter[str] = Counter()

    def key(self, purpose: str) -> bytes:
        """A key of this rank's own."""
        self._drawn[purpose] += 1
        return self._bound(self._secrets.key(purpose, self.steps, self._drawn[purpose], world()[0]))

    def noise_key(self, context: Callable[[], str]) -> bytes:
        """The step's key, the same on every rank. All ranks call this together. `context` gives a `step_context`."""
        if self._secrets.seeded:
            self.history = extended_history(self.history, context())
        keys = [self._secrets.key("noise", self.steps, self.history)]
        if world()[1] > 1:
            # Over gloo, because NCCL would carry it on the current device, which may be another rank's, and wait.
            self._hosts = self._hosts or dist.new_group(backend="gloo")
            dist.broadcast_object_list(keys, src=0, group=self._hosts)
        return self._bound(keys[0])

    def watch_draws(self, *devices: torch.device | str) -> Callable[[], None]:
        """Call the result later, to note whether anything has been drawn since now."""
        before = self.seeded and not self.has_drawn and generator_states(*devices)

        def note() -> None:
            self.has_drawn = self.has_drawn or bool(before and before != generator_states(*devices))

        return note

    def for_epoch(self) -> Secrets:
        """A source whose keys do not depend on how far ahead the loader reads."""
        return Secrets(int.from_bytes(self.key("epoch"))) if self._secrets.seeded else Secrets()

    def _bound(self, key: bytes) -> bytes:
        if not self._secrets.seeded:
            return key
        if self.origin is None:
            digest = hashlib.sha256()
            for param in self._params:
                digest.update(param.detach().flatten().cpu().view(torch.uint8).numpy().tobytes())
            self.origin = digest.hexdigest()
        return subkey(key, self.origin)
