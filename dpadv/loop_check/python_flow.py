"""Follows a value that has left torch, as by .item() or NumPy, through the user's Python variables.

Such a value is free to be logged, but must not come back as an operand. A plain float cannot be marked, and its
size says nothing: so this reads the source of the line that uses it, and follows each name back to its assignments.
"""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from dpadv.loop_check.sites import calling_frame

_UNKNOWN = object()
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_ADDS_TO_CONTAINER = ("append", "extend", "insert", "add", "update", "setdefault")


class PythonFlow:
    """The expressions that have read something, and what depends on them.

    `judge` says of a variable's present value that it is such a thing (True), cannot hold one (False), or may (None).
    """

    def __init__(self, judge: Callable[[Any], bool | None]) -> None:
        self._judge = judge
        self._reads: dict[ast.AST, bool] = {}  # and whether the function that it is in returns what it read
        self._sources: set[_Source] = set()
        self._tensors: set[ast.AST] = set()
        self._fields: tuple[int, set[str]] = 0, set()

    def note_read(self, frame: FrameType) -> None:
        """The expression that `frame` is running reads a value. So does a call to a function that returns it."""
        while here := _running(frame.f_code, frame.f_lasti):
            source, node = here
            if node not in self._reads:
                self._reads[node] = False
                self._sources.add(source)
                returns = source.returns[source.function_of(node)]
                self._reads[node] = any(self._carries(each, source, None, set()) for each in returns)
            if not self._reads[node] or not frame.f_back:
                return
            frame = calling_frame(frame.f_back)

    def reaches(self, frame: FrameType) -> bool | None:
        """Whether the expression that `frame` is running uses what was read. None if its source is not to be had."""
        here = _running(frame.f_code, frame.f_lasti)
        return None if here is None else self._carries(here[1], here[0], frame, set())

    def note_tensor(self, frame: FrameType) -> None:
        """The expression that `frame` is running gives a tracked tensor, which answers for its own operands."""
        if here := _running(frame.f_code, frame.f_lasti):
            self._tensors.add(here[1])

    def fields(self) -> set[str]:
        """The attributes, of any object, that are given something that was read."""
        if self._fields[0] != len(self._reads):
            names = {
                name[1:]
                for source in self._sources
                for (owner, name), values in list(source.assignments.items())
                if owner is None and any(self._carries(given, source, None, set()) for given in values)
            }
            self._fields = len(self._reads), names
        return self._fields[1]

    def _carries(self, node: ast.AST, source: _Source, frame: FrameType | None, seen: set[ast.AST]) -> bool:
        if node in self._reads:
            return True
        if node in seen or isinstance(node, ast.Lambda) or (seen and node in self._tensors):
            return False
        seen.add(node)
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "len":
            return any(self._has_read_length(arg, source, frame, seen) for arg in node.args)
        if name := _name(node):
            value = _resolved(node, frame)
            if value is not _UNKNOWN and (verdict := self._judge(value)) is not None:
                return verdict
            if self._assigned(node, name, value, source, frame, seen):
                return True
        return any(self._carries(child, source, frame, seen) for child in ast.iter_child_nodes(node))

    def _has_read_length(self, node: ast.AST, source: _Source, frame: FrameType | None, seen: set[ast.AST]) -> bool:
        # The length of one of the batch's own lists is only the batch's size.
        return self._judge(_resolved(node, frame)) is not True and self._carries(node, source, frame, seen)

    def _assigned(
        self, node: ast.AST, name: str, value: Any, source: _Source, frame: FrameType | None, seen: set[ast.AST]
    ) -> bool:
        """Whether the variable, attribute or key is anywhere given something that was read."""
        here, is_field = source.function_of(node), name.startswith(".")
        owner = None if is_field else source.owner_of(name, here)
        for other in self._sources | {source} if is_field else (source,):
            for given in other.assignments.get((owner, name), ()):
                if self._carries(given, other, frame if other.function_of(given) is here else None, seen):
                    return True
        if is_field or owner is not here or not frame or not frame.f_back or name not in _parameters(here):
            return False
        caller = calling_frame(frame.f_back)
        if not (call := _running(caller.f_code, caller.f_lasti)) or not isinstance(call[1], ast.Call):
            return False
        arguments = [*call[1].args, *(keyword.value for keyword in call[1].keywords)]
        # An argument that is a plain variable is this parameter only if it is the same object.
        possible = [each for each in arguments if (given := _resolved(each, caller)) is _UNKNOWN or given is value]
        return any(self._carries(each, call[0], caller, seen) for each in possible)


class _Source:
    """One file's assignments, by (the function that owns the variable, its name). A field is (None, ".name")."""

    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self.ending_at: dict[tuple[Any, Any], list[ast.AST]] = defaultdict(list)
        self.returns: dict[ast.AST, list[ast.AST]] = defaultdict(list)
        self.assignments: dict[tuple[ast.AST | None, str], list[ast.AST]] = defaultdict(list)
        self._locals: dict[ast.AST, set[str]] = {}
        for node in self.parents:
            if isinstance(node, ast.expr | ast.stmt):
                self.ending_at[node.end_lineno, node.end_col_offset].append(node)
            if isinstance(node, ast.Return | ast.Yield) and node.value:
                self.returns[self.function_of(node)].append(node.value)
            elif isinstance(node, ast.Lambda):
                self.returns[node].append(node.body)
        for node in self.parents:
            for name, given in _assignments_in(node):
                owner = None if name.startswith(".") else self.owner_of(name, self.function_of(node))
                self.assignments[owner, name].append(given)

    def function_of(self, node: ast.AST) -> ast.AST:
        while node in self.parents and not isinstance(node := self.parents[node], _FUNCTIONS):
            pass
        return node

    def owner_of(self, name: str, function: ast.AST) -> ast.AST:
        """The function, or the module, whose variable `name` is when `function` uses it."""
        while function is not self._tree:
            if function not in self._locals:
                own = [
                    node for node in ast.walk(function) if node is not function and self.function_of(node) is function
                ]
                stored = {node.id for node in own if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
                outer = {each for node in own if isinstance(node, ast.Global | ast.Nonlocal) for each in node.names}
                self._locals[function] = (stored | _parameters(function)) - outer
            if name in self._locals[function]:
                break
            function = self.function_of(function)
        return function


def _assignments_in(node: Any) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(node, ast.Assign):
        for target in node.targets:
            yield from _bound(target, node.value)
    elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
        yield from _bound(node.target, node.value)
    elif isinstance(node, ast.For | ast.comprehension):
        yield from _bound(node.target, node.iter)
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _ADDS_TO_CONTAINER:
        for given in (*node.args, *node.keywords):
            yield from _bound(node.func.value, given)  # type: ignore[attr-defined]


def _bound(target: ast.AST, given: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(target, ast.Tuple | ast.List):
        paired = isinstance(given, ast.Tuple | ast.List) and len(given.elts) == len(target.elts)
        for place, part in enumerate(target.elts):
            yield from _bound(part, given.elts[place] if paired else given)  # type: ignore[attr-defined]
    elif name := _name(target):
        yield name, given
    elif isinstance(target, ast.Subscript | ast.Starred):
        yield from _bound(target.value, given)


def _name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return f".{node.attr}"
    key = node.slice.value if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) else None
    return f".{key}" if isinstance(key, str) else None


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


def _parameters(function: ast.AST) -> set[str]:
    arguments = function.args if isinstance(function, _FUNCTIONS) else None
    return {node.arg for node in ast.iter_child_nodes(arguments) if isinstance(node, ast.arg)} if arguments else set()


@functools.lru_cache(maxsize=4096)
def _running(code: CodeType, offset: int) -> tuple[_Source, ast.AST] | None:
    """The expression that the instruction at `offset` belongs to; for a store, its whole statement."""
    if (source := _parsed("".join(linecache.getlines(code.co_filename)))) is None:
        return None
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    # By its end, because a method call over several lines is placed at the method's name.
    around: list[Any] = source.ending_at.get((end_line, end_column), [])
    around = [node for node in around if (node.lineno, node.col_offset) <= (line, column)]
    if not around:
        return None
    node = around[-1]  # the walk is breadth first, so this is the innermost
    while isinstance(getattr(node, "ctx", None), ast.Store):
        node = source.parents[node]
    return source, node.iter if isinstance(node, ast.For) else node


@functools.cache
def _parsed(text: str) -> _Source | None:
    try:
        return _Source(ast.parse(text))
    except SyntaxError:  # the file has been edited since, or is a notebook's cell
        return None


def is_literal(number: float, frame: FrameType) -> bool:
    """Whether the number is written out in the expression that `frame` is running."""
    return number in _literals(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=4096)
def _literals(code: CodeType, offset: int) -> frozenset[Any]:
    here = _running(code, offset)
    written = [node.value for node in ast.walk(here[1]) if isinstance(node, ast.Constant)] if here else code.co_consts
    numbers = {each for each in written if isinstance(each, int | float)}
    return frozenset(numbers | {-each for each in numbers})
