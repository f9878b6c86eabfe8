"""A run's whole state as one checksummed safetensors file. It holds no seed, key or generator state."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from dpadv.training.files import FORMAT_VERSION, FolderLock, check_format_version, write_atomically


@dataclass(frozen=True)
class Identity:
    """What makes a run this run. A resumed one must match it."""

    recipe: dict[str, Any]
    data: str  # digest
    architecture: str  # digest
    seed_check: int | None  # one byte: enough to notice a mistyped seed, too little to recover it

    def check_resumed_as(self, now: "Identity", folder: Path) -> None:
        changed = [
            f"{k} was {self.recipe.get(k)!r} and is now {v!r}" for k, v in now.recipe.items() if v != self.recipe.get(k)
        ]
        if self.data != now.data:
            problem = "the data has changed"
        elif changed:
            raise ValueError(
                f"cannot resume {folder}: the recipe has changed ({'; '.join(changed)}). "
                "Give the folder itself as the recipe (--recipe) to go on as it began, or choose another folder"
            )
        elif self.architecture != now.architecture:
            problem = "the model has changed"
        elif self.seed_check != now.seed_check:
            problem = "it had no seed" if self.seed_check is None else "it needs the seed that it started with"
        else:
            return
        raise ValueError(f"cannot resume {folder}: {problem}. Repeat the first command, or choose another folder")


@dataclass(frozen=True)
class Checkpoint:
    identity: Identity
    starting_weights: str  # digest
    noise_multiplier: float | None
    steps_done: int
    tensors: dict[str, Tensor]
    history: str = ""  # a digest of how the private steps so far were carried out
    # 0.3.0 wrote none of these.
    earlier: str | None = None  # what had been spent on the starting weights: a `Spending` as JSON
    trained: list[str] = field(default_factory=list)  # the tensors that it was spent on
    weights_sha256: str | None = None  # of the recipe's file of starting weights
    recipe_origin: dict[str, Any] | None = None

    @property
    def released(self) -> dict[str, Tensor]:
        """The weights that the run would release."""
        part = "average." if self.identity.recipe["ema_decay"] else "model."
        return {name.removeprefix(part): value for name, value in self.tensors.items() if name.startswith(part)}


def on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous CPU copies that share no memory, as safetensors needs them."""
    return {k: v.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for k, v in tensors.items()}


def digest(tensors: Mapping[str, Tensor], text: str = "") -> str:
    hashed = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        hashed.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        hashed.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def architecture_digest(model: nn.Module) -> str:
    layers = [f"{type(module).__qualname__}({module.extra_repr()})" for module in model.modules()]
    shapes = [(name, tuple(param.shape), param.requires_grad) for name, param in model.named_parameters()]
    return digest({}, re.sub(r"0x[0-9a-f]+", "", f"{layers}{shapes}"))  # addresses differ between processes


def save_checkpoint(path: Path, checkpoint: Checkpoint, lock: FolderLock | None = None) -> None:
    facts = {**vars(checkpoint), "identity": asdict(checkpoint.identity), "format_version": FORMAT_VERSION}
    tensors = on_host(facts.pop("tensors"))
    text = json.dumps(facts)
    write_atomically(path, save(tensors, {"facts": text, "sha256": digest(tensors, text)}), lock)


def load_checkpoint(path: Path) -> Checkpoint:
    damaged = f"{path} is damaged, so the run cannot go on from it: restore a copy, or train in another folder"
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        facts, checksum = json.loads(metadata["facts"]), metadata["sha256"]
    except (SafetensorError, KeyError, ValueError) as error:
        raise ValueError(damaged) from error
    check_format_version(facts.pop("format_version", None), path)
    if digest(tensors, metadata["facts"]) != checksum:
        raise ValueError(damaged)
    return Checkpoint(Identity(**facts.pop("identity")), tensors=tensors, **facts)
