"""The package's import graph, including imports inside functions and under TYPE_CHECKING."""

import ast
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name

import pytest

from tests.helpers import ROOT

PACKAGE = "autoanchor_torch"
# A module may import from its own subpackage and from those of a lower level. Private top-level modules are level 0.
LEVELS = {"ops": 1, "datasets": 2, "models": 2, "fitting": 3, "diagnostics": 4, "yolov5": 5, "cli": 6, "__main__": 7}
PATHS = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / PACKAGE).rglob("*.py")}


def list_imports(module):
    """Return the absolute names of all that `module` imports."""
    names = set()
    for node in ast.walk(ast.parse(PATHS[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names.update([base], (f"{base}.{alias.name}" for alias in node.names))
    return names


def test_package_imports_follow_the_levels_without_a_cycle():
    graph = {module: list_imports(module) & PATHS.keys() for module in PATHS if module != f"{PACKAGE}.__init__"}
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)
    for module, imports in graph.items():
        source = module.split(".")[1]
        for target in {name.split(".")[1] for name in imports} - {source}:
            assert target not in LEVELS or LEVELS[target] < LEVELS.get(source, 0), f"{module} imports {target}"


@pytest.mark.parametrize("name", ["gpu", "hook", "interfaces", "peers", "quality", "reading", "refit", "speed"])
def test_benchmark_modules_import_and_have_an_entry_point(name):
    assert callable(import_module(f"benchmarks.{name}").main)
