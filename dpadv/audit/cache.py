"""Results kept on disk, so that an interrupted audit goes on where it stopped."""

import hashlib
import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from dpadv.training.files import FolderLock, write_atomically


def fingerprint(*facts: object) -> str:
    parts = (hashlib.sha256(fact if isinstance(fact, bytes) else repr(fact).encode()).digest() for fact in facts)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


@dataclass(frozen=True)
class Cache:
    """A result's file is named by a hash of all that it depends on, so it cannot answer another question."""

    folder: Path | None
    scope: str = ""
    lock: FolderLock | None = None

    def within(self, *facts: object) -> "Cache":
        """The part of this cache for results that also depend on `facts`, whose repr must be complete."""
        return Cache(self.folder, fingerprint(self.scope, *facts), self.lock)

    def array(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        if self.folder is None:
            return compute()
        path = self.folder / f"{fingerprint(self.scope, name)}.npz"
        with (
            suppress(FileNotFoundError, BadZipFile, EOFError, ValueError),
            np.load(io.BytesIO(path.read_bytes())) as kept,
        ):
            return kept["values"]
        values, content = compute(), io.BytesIO()
        np.savez(content, values=values)
        write_atomically(path, content.getvalue(), self.lock)
        return values


NO_CACHE = Cache(None)
