"""The run folder's layout, and writing to it so that a crash at any moment loses nothing."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def weights(self) -> Path:
        return self.root / "model.safetensors"

    @property
    def figures(self) -> Path:
        """Written last, so a run that has it is finished."""
        return self.root / "run.json"

    @property
    def confidential(self) -> Path:
        return self.root / "confidential"

    @property
    def checkpoint(self) -> Path:
        return self.confidential / "checkpoint.safetensors"

    @property
    def source(self) -> Path:
        return self.confidential / "source.json"

    @property
    def legacy_data(self) -> bool:
        """Whether the run's data may have been read by the rules of dpadv 0.3."""
        try:
            return bool(json.loads(self.source.read_bytes()).get("legacy", True))
        except (OSError, ValueError):
            return False

    def probe(self, epoch: int) -> Path:
        return self.confidential / "epochs" / f"{epoch:04d}.safetensors"

    def check_available(self, resume: bool) -> None:
        """Refuse a folder in which training would overwrite something."""
        if self.root.exists() and not self.root.is_dir():
            raise ValueError(f"{self.root} is a file: give a folder for the run")
        released = self.figures.exists() or self.weights.exists()
        if not resume and (released or self.checkpoint.exists()):
            raise ValueError(f"{self.root} already holds a run: choose another folder, or continue it with --resume")
        if released and not self.checkpoint.exists():
            raise ValueError(f"{self.root} holds a model but no checkpoint to resume from: choose another folder")


@dataclass(frozen=True)
class FolderLock:
    path: Path
    held: os.stat_result  # no other file can get this one's inode while the lock keeps it open

    def check(self) -> None:
        """A lock goes with its folder. Whatever is made in that place afterwards is someone else's."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(self.held, self.path.stat()):
                return
        raise ValueError(
            f"{self.path.parent} was deleted or moved while this job was working in it, so the job has stopped and "
            "left that place alone: start it again, with --resume if the folder was moved"
        )


def write_atomically(path: Path, content: bytes | str, lock: FolderLock | None = None) -> None:
    """After a crash or a full disk, `path` holds its old content or all of the new. A lost `lock` writes nothing."""
    if lock:
        lock.check()
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if lock:
            lock.check()
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, lock: FolderLock | None = None) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False) + "\n", lock)


@contextmanager
def folder_lock(folder: Path) -> Iterator[FolderLock]:
    """Keep other processes out of `folder`. The system drops the lock when its holder dies."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(f"another process is working in {folder}: wait for it to end, or stop it") from None
    try:
        yield FolderLock(folder / ".lock", (folder / ".lock").stat())
    finally:
        lock.release()


def check_format_version(found: object, path: Path) -> None:
    if isinstance(found, int) and found > FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {found}, and this dpadv reads {FORMAT_VERSION}: upgrade dpadv")
    if found != FORMAT_VERSION:
        raise ValueError(f"{path} has no valid format_version: it is damaged, or dpadv did not write it")
