"""The user's source: which expression a frame is running, and what each variable is assigned."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from dpadv.loop_check.op_kinds import is_write

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_STORE_THEIR_ARGUMENTS = ("append", "extend", "insert", "add", "update", "setdefault", "fit", "partial_fit")


class Unpacked(ast.AST):
    """Item `place` of what `value` gives, as in `loss, count = step()`."""

    _fields = ("value",)

    def __init__(self, value: ast.AST, place: int) -> None:
        self.value, self.place = value, place


class Stored(ast.AST):
    """Something that is put into a container, and so has no part in its length."""

    _fields = ("value",)

    def __init__(self, value: ast.AST) -> None:
        self.value = value


class Source:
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
        while isinstance(node, Unpacked | Stored):
            node = node.value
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
                stored |= {node.name for node in own if isinstance(node, ast.FunctionDef)}
                outer = {each for node in own if isinstance(node, ast.Global | ast.Nonlocal) for each in node.names}
                self._locals[function] = (stored | parameters_of(function)) - outer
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
    elif isinstance(node, ast.FunctionDef):
        yield node.name, node
    elif isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
        if method.attr in _STORE_THEIR_ARGUMENTS or is_write(method.attr):
            for given in (*node.args, *node.keywords):
                yield from _bound(method.value, Stored(given))
    elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "setattr" and len(node.args) == 3:
        yield f".{getattr(node.args[1], 'value', '')}", node.args[2]


def _bound(target: Any, given: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(target, ast.Tuple | ast.List):
        items = given.elts if isinstance(given, ast.Tuple | ast.List) and len(given.elts) == len(target.elts) else None
        for place, part in enumerate(target.elts):
            yield from _bound(part, items[place] if items else Unpacked(given, place))
    elif isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute):  # mean.mul_(0.9).add_(given)
        yield from _bound(target.func.value, given)
    elif isinstance(target, ast.Starred) or getattr(target, "attr", None) == "data":
        yield from _bound(target.value, given)
    elif name := name_of(target):
        yield name, given
    elif isinstance(target, ast.Subscript):  # counts[label] += 1 stores the label
        yield from _bound(target.value, given)
        yield from _bound(target.value, target.slice)


def name_of(node: Any) -> str | None:
    """A variable's name; or for an attribute or a string key, however it is read, a dot and its name."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return f".{node.attr}"
    key = node.slice if isinstance(node, ast.Subscript) else None
    if isinstance(node, ast.Call):
        place = 0 if getattr(node.func, "attr", None) == "get" else 1 if name_of(node.func) == "getattr" else None
        key = node.args[place] if place is not None and place < len(node.args) else None
    return f".{key.value}" if isinstance(key, ast.Constant) and isinstance(key.value, str) else None


def parameters_of(function: ast.AST) -> set[str]:
    arguments = function.args if isinstance(function, _FUNCTIONS) else None
    return {node.arg for node in ast.iter_child_nodes(arguments) if isinstance(node, ast.arg)} if arguments else set()


@functools.lru_cache(maxsize=4096)
def running(code: CodeType, offset: int) -> tuple[Source, ast.AST] | None:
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
def _parsed(text: str) -> Source | None:
    try:
        return Source(ast.parse(text))
    except SyntaxError:  # the file has been edited since, or is a notebook's cell
        return None


def is_literal(number: float, frame: FrameType) -> bool:
    """Whether the number is written out in the expression that `frame` is running."""
    return number in _literals(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=4096)
def _literals(code: CodeType, offset: int) -> frozenset[Any]:
    here = running(code, offset)
    written = [node.value for node in ast.walk(here[1]) if isinstance(node, ast.Constant)] if here else code.co_consts
    numbers = {each for each in written if isinstance(each, int | float)}
    return frozenset(numbers | {-each for each in numbers})
