"""The rules of the source's layout, in docs/development.md."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CORE = ROOT / "plugins" / "keepstep"
LAYERS = ["loop", "_session", "_guards", "_step", "_engines", "_distributed"]
ADAPTERS = [CORE / "loop.py", *ROOT.glob("*_cb/keepstep_*/")]


def nodes(path):
    files = [path] if path.is_file() else sorted(path.rglob("*.py"))
    return [node for file in files for node in ast.walk(ast.parse(file.read_text()))]


def core_modules_imported_by(path):
    found = set()
    for node in nodes(path):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "keepstep":
            private = [f"keepstep.{each.name}" for each in node.names if each.name.startswith("_")]
            found.update(private if node.module == "keepstep" and private else [node.module])
    return found


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_down(layer):
    path = CORE / layer if (CORE / layer).is_dir() else CORE / f"{layer}.py"
    imported = {name.split(".")[1] for name in core_modules_imported_by(path) if "." in name}
    assert imported and imported.isdisjoint(LAYERS[: LAYERS.index(layer)])


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda path: path.stem)
def test_an_adapter_imports_only_its_interface(adapter):
    allowed = {"keepstep", "keepstep._session", "keepstep._config", "keepstep._patching"}
    assert {"keepstep._session"} <= core_modules_imported_by(adapter) <= allowed
