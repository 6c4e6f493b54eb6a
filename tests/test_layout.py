"""The order of imports between the packages, and what each may pull in."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LEVELS = {"kernels": 0, "models": 1, "engine": 2, "kvtransfer": 2, "router": 3, "prefill": 3, "decode": 3, "cluster": 4}
ROUTER_LEVELS = {"registry": 0, "text": 0, "dispatch": 1, "observability": 2, "control": 3, "api": 4}


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, [*node.module.split("."), alias.name]) for alias in node.names)


@pytest.mark.parametrize("folder", LEVELS)
def test_imports_run_downward(folder):
    assert (ROOT / "src/batonserve" / folder).resolve() == ROOT / folder
    for path, (top, second, *_) in ((path, [*name, None]) for path, name in imports(folder)):
        assert top not in LEVELS, path
        assert top != "pickle" or path.name in ("pdparams.py", "pytorch_bin.py"), path
        assert top != "ray" or folder == "cluster", path
        assert top not in ("torch", "paddle") or path.name == f"{top}_backend.py", path
        if top == "batonserve":
            assert second != "bench" or path == ROOT / "cluster/cli/main.py", path
            assert second == folder or LEVELS.get(second, -1) < LEVELS[folder], path


def import_graph():
    """Each of Baton's modules, and those that it imports anywhere: in a function or for type checking too."""
    modules = {}
    for folder in ("src/batonserve", "bench", *LEVELS):
        package = () if folder == "src/batonserve" else (folder,)
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            modules[path] = ".".join(["batonserve", *package, *parts]).removesuffix(".__init__")
    graph = {module: set() for module in modules.values()}
    for folder in ("src/batonserve", "bench", *LEVELS):
        for path, name in imports(folder):
            prefixes = (".".join(name[:length]) for length in range(len(name), 0, -1))
            imported = next((prefix for prefix in prefixes if prefix in graph), None)
            if imported:
                graph[modules[path]].add(imported)
    return graph


def test_no_modules_import_each_other_in_a_cycle():
    graph = import_graph()
    assert "batonserve.cluster.cli.main" in graph["batonserve.__main__"]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


@pytest.mark.parametrize("folder", ROUTER_LEVELS)
def test_the_routers_folders_import_in_one_direction(folder):
    assert {path.parent.name for path in ROOT.glob("router/*/__init__.py")} == set(ROUTER_LEVELS)
    for path, name in imports(f"router/{folder}"):
        if name[:2] == ["batonserve", "router"] and name[2] != folder:
            assert ROUTER_LEVELS.get(name[2], -1) < ROUTER_LEVELS[folder], path
