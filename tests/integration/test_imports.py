"""The package's modules import each other in one direction."""

import ast
import graphlib
from pathlib import Path

import moegraph

ROOT = Path(moegraph.__file__).parent
LAYERS = ["results", "ops", "capture", "checking", "engines", "tools"]


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in ROOT.rglob("*.py*") if path.suffix != ".pyc"}


def imports_of(path):
    """Also those within functions, and those for the type checker."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            home = getattr(node, "module", alias.name)
            yield f"{home}.{alias.name}" if f"{home}.{alias.name}" in MODULES else home


GRAPH = {name: MODULES.keys() & set(imports_of(path)) for name, path in MODULES.items()}


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES) > 100


def test_no_layer_imports_a_higher_one():
    def layer(module):
        return next(
            (at for at, name in enumerate(LAYERS) if module.startswith(f"moegraph.{name}")), -1
        )

    assert [(a, b) for a in GRAPH for b in GRAPH[a] if 0 <= layer(a) < layer(b)] == []
