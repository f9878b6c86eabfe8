"""Where in the user's code an op was called."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

import torch

_OWN_FOLDERS = tuple(folder + os.sep for folder in (torch.__path__[0], os.path.dirname(os.path.dirname(__file__))))


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f"\n    {source}" if source else "")


def calling_frame(frame: FrameType | None = None) -> FrameType:
    """The nearest frame, from `frame` or from here outwards, that is neither torch's nor dpadv's."""
    frame = frame or sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_FOLDERS):
        frame = frame.f_back
    return frame


def site_of(frame: FrameType) -> Site:
    """The user's own line behind a frame that may be in a library, or that frame's line if there is none."""
    own: FrameType | None = frame
    while own and _is_installed(own.f_code.co_filename):
        own = own.f_back
    own = own or frame
    return Site(own.f_code.co_filename, own.f_lineno)


@functools.cache
def _is_installed(file: str) -> bool:
    return file.startswith(_OWN_FOLDERS) or "-packages" + os.sep in file
