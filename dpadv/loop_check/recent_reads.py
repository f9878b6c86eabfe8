"""Recognises a float that was read from the batch by its digits, whichever way it has come back."""

from __future__ import annotations

import math
from collections import deque

_REMEMBERED, _MAX_CLEARED = 32, 4096


class RecentReads:
    """A statistic has random digits, so a number that is a round multiple of it, say, is no coincidence."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=_REMEMBERED)
        self._cleared: set[float] = set()  # these were in use before whatever is read next

    def note(self, read: object) -> None:
        for value in read[:_REMEMBERED] if isinstance(read, list) else [read]:
            if isinstance(value, float) and math.isfinite(value) and not _is_round(value, 7):
                self._latest.append(value)

    def explain(self, number: object) -> bool:
        if not self._latest or not isinstance(number, float) or number in self._cleared or _is_round(number, 7):
            return False
        if any(_follows_from(number, value) for value in self._latest):
            return True
        if len(self._cleared) > _MAX_CLEARED:
            self._cleared.clear()
        self._cleared.add(number)
        return False


def _follows_from(number: float, value: float) -> bool:
    root, guard = math.sqrt(abs(value)), float(f"{number - value:.0e}")
    scaled = (number / value, number * value, number / root, number * root)
    return value + guard == number or any(_is_round(each, 3) for each in scaled)


def _is_round(number: float, digits: int) -> bool:
    return math.isclose(number, float(f"{number:.{digits}g}"), rel_tol=1e-14)
