"""The order of imports between the packages, and what each may pull in."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LEVELS = {"kernels": 0, "models": 1, "engine": 2, "kvtransfer": 2, "router": 3, "prefill": 3, "decode": 3, "cluster": 4}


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
        assert top != "pickle" or path.name == "pdparams.py", path
        assert top != "ray" or folder == "cluster", path
        assert top not in ("torch", "paddle") or path.name == f"{top}_backend.py", path
        if top == "batonserve":
            assert second != "bench" or path == ROOT / "cluster/cli/main.py", path
            assert second == folder or LEVELS.get(second, -1) < LEVELS[folder], path
