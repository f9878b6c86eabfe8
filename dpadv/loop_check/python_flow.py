"""Follows a value that has left torch, as by .item() or NumPy, through the user's Python variables.

Such a value is free to be logged, but must not come back as an operand. A plain float cannot be marked, and its
size says nothing: so this reads the source of the line that uses it, and follows each name back to its assignments.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FrameType, FunctionType
from typing import Any

from dpadv.loop_check.sites import calling_frame
from dpadv.loop_check.source import Source, Stored, Unpacked, name_of, parameters_of, running

_UNKNOWN = object()


@dataclass(frozen=True)
class _Search:
    source: Source
    frame: FrameType | None  # in which the variables have their present values, if it is known
    into_functions: bool = False  # whether a function carries what it closes over
    for_length: bool = False
    seen: set[ast.AST] = field(default_factory=set)


class PythonFlow:
    """The expressions that have read something, and what depends on them.

    `judge` says of a variable's present value that it is such a thing (True), cannot hold one (False), or may (None).
    """

    def __init__(self, judge: Callable[[Any], bool | None]) -> None:
        self._judge = judge
        self._reads: dict[ast.AST, set[int] | None] = {}  # and for a call that returns a tuple, in which items
        self._returned: dict[ast.AST, set[int] | None] = {}  # the same, for what each read's own function returns
        self._sources: set[Source] = set()
        self._tensors: set[ast.AST] = set()
        self._fields: tuple[int, set[str]] = 0, set()

    def note_read(self, frame: FrameType) -> None:
        """The expression that `frame` is running reads a value. So does a call to a function that returns it."""
        items: set[int] | None = None
        while here := running(frame.f_code, frame.f_lasti):
            source, node = here
            node = node.value if isinstance(node, ast.Assign) else node  # it read as it stored, or as it unpacked
            known = self._reads.get(node, set())
            if known is not None and (items is None or not items <= known):
                self._reads[node] = None if items is None else known | items
                self._returned[node] = self._items_returned(source, source.function_of(node))
                self._sources.add(source)
            if (items := self._returned[node]) == set() or not frame.f_back:
                return
            frame = calling_frame(frame.f_back)

    def note_tensor(self, frame: FrameType) -> None:
        """The expression that `frame` is running gives a tracked tensor, which answers for its own operands."""
        if here := running(frame.f_code, frame.f_lasti):
            self._tensors.add(here[1])

    def reaches(self, frame: FrameType, into_functions: bool = False) -> bool | None:
        """Whether the expression that `frame` is running uses what was read. None if its source is not to be had."""
        here = running(frame.f_code, frame.f_lasti)
        return None if here is None else self._carries(here[1], _Search(here[0], frame, into_functions))

    def fields(self) -> set[str]:
        """The attributes, of any object, that are given something that was read."""
        if self._fields[0] != len(self._reads):
            names = {
                name[1:]
                for source in self._sources
                for (owner, name), values in list(source.assignments.items())
                if owner is None and any(self._carries(given, _Search(source, None)) for given in values)
            }
            self._fields = len(self._reads), names
        return self._fields[1]

    def _items_returned(self, source: Source, function: ast.AST) -> set[int] | None:
        items: set[int] = set()
        for returned in source.returns[function]:
            if isinstance(returned, ast.Tuple):
                items |= {at for at, item in enumerate(returned.elts) if self._carries(item, _Search(source, None))}
            elif self._carries(returned, _Search(source, None)):
                return None
        return items

    def _carries(self, node: ast.AST, search: _Search) -> bool:
        if node in self._reads:  # but what a function reads while it runs on one example is that example's own
            return not (search.into_functions and search.source.function_of(node) in search.seen)
        if node in search.seen or (search.seen and node in self._tensors):
            return False
        search.seen.add(node)
        if isinstance(node, ast.Lambda | ast.FunctionDef):
            return search.into_functions and self._any_part(node, replace(search, frame=None))
        if isinstance(node, Stored) and search.for_length:
            return False
        if isinstance(node, Unpacked) and (items := self._reads.get(node.value)):
            return node.place in items
        if isinstance(node, ast.Call) and name_of(node.func) == "len" and node.args:
            # The length of one of the batch's own lists is only the batch's size.
            is_own = self._judge(_resolved(node.args[0], search.frame)) is True
            return not is_own and self._carries(node.args[0], replace(search, for_length=True))
        if name := name_of(node):
            value = _resolved(node, search.frame)
            looked_into = value is _UNKNOWN or (search.into_functions and isinstance(value, FunctionType))
            if not looked_into and (verdict := self._judge(value)) is not None:
                return verdict
            if self._is_assigned(node, name, search) or self._is_passed(node, name, value, search):
                return True
        return self._any_part(node, search)

    def _any_part(self, node: ast.AST, search: _Search) -> bool:
        return any(self._carries(part, search) for part in ast.iter_child_nodes(node))

    def _is_assigned(self, node: ast.AST, name: str, search: _Search) -> bool:
        """Whether the variable, attribute or key is anywhere given something that was read."""
        here, is_field = search.source.function_of(node), name.startswith(".")
        owner = None if is_field else search.source.owner_of(name, here)
        for source in self._sources | {search.source} if is_field else (search.source,):
            for given in source.assignments.get((owner, name), ()):
                frame = search.frame if source.function_of(given) is here else None
                if self._carries(given, replace(search, source=source, frame=frame)):
                    return True
        return False

    def _is_passed(self, node: ast.AST, name: str, value: Any, search: _Search) -> bool:
        """Whether it is a parameter for which the caller gave something that was read."""
        frame = search.frame
        if not frame or not frame.f_back or name not in parameters_of(search.source.function_of(node)):
            return False
        caller = calling_frame(frame.f_back)
        source, call = running(caller.f_code, caller.f_lasti) or (None, None)
        if not source or not isinstance(call, ast.Call):
            return False
        # An argument that is a plain variable is this parameter only if it is the same object.
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        possible = [each for each in arguments if (given := _resolved(each, caller)) is _UNKNOWN or given is value]
        if name == "self":
            possible = [call.func]
        return any(self._carries(each, replace(search, source=source, frame=caller)) for each in possible)


def _resolved(node: ast.AST, frame: FrameType | None) -> Any:
    """The present value of a variable, or of a field or item of one, if that can be had without running any code."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id, _UNKNOWN)) if frame else _UNKNOWN
    if isinstance(node, ast.Attribute):
        return getattr(_resolved(node.value, frame), "__dict__", {}).get(node.attr, _UNKNOWN)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        holder, key = _resolved(node.value, frame), node.slice.value
        items = dict(enumerate(holder[:8])) if isinstance(holder, list | tuple) else holder
        return items.get(key, _UNKNOWN) if isinstance(items, dict) else _UNKNOWN
    return _UNKNOWN
