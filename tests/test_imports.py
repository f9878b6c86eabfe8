"""Imports point one way. Those inside functions and under TYPE_CHECKING count too."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A part may import only from the layers after its own.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"audit"},
    {"training", "dropin"},
    {"attacks"},
    {"loop_check"},
    {"privacy", "replay"},
    {"gradients"},
    {"devices", "scope"},
    {"internals"},
    {"kernels"},
]
STANDALONE = {"data", "models"}  # these import nothing else of ours, and only training and what is above it use them


def modules():
    for package in (ROOT / "dpadv", ROOT / "kernels" / "dpadv_kernels"):
        for path in package.rglob("*.py"):
            yield ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"), path


def imported_by(path, known):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in known else node.module for name in names)


def part(module):
    return "kernels" if module.startswith("dpadv_kernels") else module.partition(".")[2].partition(".")[0]


def graph():
    paths = {name: path for name, path in modules() if name != "dpadv"}  # which holds the version, and loads lazily
    return {name: set(imported_by(path, paths)) & paths.keys() for name, path in paths.items()}


def test_there_is_no_cycle():
    # An op in dpadv_kernels loads its Triton twin on first use, and the twin shares the op's constants.
    ours = {name: imported for name, imported in graph().items() if part(name) != "kernels"}
    order = list(graphlib.TopologicalSorter(ours).static_order())
    assert order.index("dpadv.training.recipe") < order.index("dpadv.training.runs") < order.index("dpadv.cli")


def test_parts_import_only_from_lower_layers():
    depth = {name: level for level, layer in enumerate(LAYERS) for name in layer}

    def allowed(user, used):
        if user == used or user in STANDALONE:
            return user == used
        return depth[user] <= depth["training"] if used in STANDALONE else depth[user] < depth[used]

    edges = [(user, used) for user, imported in graph().items() for used in imported]
    assert [(user, used) for user, used in edges if not allowed(part(user), part(used))] == []
