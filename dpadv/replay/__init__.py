"""Record a step once and replay it: a CUDA graph on a GPU, a flat list of ops on a CPU. See docs/replay.md."""

from dpadv.replay.errors import ReplayMismatch, ReplayWarning
from dpadv.replay.replayed import Replayed

__all__ = ["ReplayMismatch", "ReplayWarning", "Replayed"]
