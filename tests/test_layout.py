"""The rules of the source's layout, from docs/maintainers/development.md."""

import ast
import inspect
import re
from pathlib import Path

import pytest

from keepstep import _engines, _session
from keepstep._guards import GUARDS

ROOT = Path(__file__).parent.parent
CORE = ROOT / "plugins" / "keepstep"
LAYERS = [
    "_commands",
    "loop",
    "_session",
    "_guards",
    "_data",
    "_remedies",
    "_step",
    "_engines",
    "_distributed",
    "_integrations",
    "_containers",
]
ADAPTERS = [CORE / "loop", *sorted(ROOT.glob("*_cb/keepstep_*/"))]
# The first kind of file declares the public callbacks, which bear the guards' names. The second is a guard.
NOT_ADAPTING = {"__init__.py", "_callbacks.py", "_sync_hooks.py"}
MOST_MEMBERS = 14


def files_of(path):
    if path.is_file():
        return [path]
    return sorted(path.rglob("*.py"))


def nodes_of(files):
    return [node for file in files for node in ast.walk(ast.parse(file.read_text()))]


def adapting_nodes(adapter):
    return nodes_of([file for file in files_of(adapter) if file.name not in NOT_ADAPTING])


def core_modules_imported_by(nodes):
    found = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            found.update(each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module == "keepstep":
            found.update(f"keepstep.{each.name}" for each in node.names if each.name.startswith("_"))
        elif isinstance(node, ast.ImportFrom):
            found.add(node.module)
    return {name for name in found if name.startswith("keepstep.")}


def names_in(nodes):
    """Returns the identifiers, and the strings that could be one, as a guard's name in a lookup is."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.alias):
            names.add(node.name)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
    return names


def public_members(kind):
    """Returns its methods, and the fields that any of them sets."""
    fields = re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(kind))
    return {name for name in [*vars(kind), *fields] if not name.startswith("_")}


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if (CORE / layer).is_dir()])
def test_imports_point_down(layer):
    files = files_of(CORE / layer)
    imported = {name.split(".")[1] for name in core_modules_imported_by(nodes_of(files))}
    assert files
    assert imported.isdisjoint(LAYERS[: LAYERS.index(layer)])


def test_the_core_imports_no_trainer():
    trainers = {"accelerate", "composer", "lightning", "pytorch_lightning", "transformers", "trl"}
    nodes = nodes_of(files_of(CORE))
    conditions = [node for node in nodes if isinstance(node, ast.If)]
    for_types = [node for node in conditions if ast.unparse(node.test) == "TYPE_CHECKING"]
    never_run = {statement for node in for_types for statement in node.body}
    imported = set()
    for node in set(nodes) - never_run:
        if isinstance(node, ast.Import):
            imported.update(each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module)
    assert {name.split(".")[0] for name in imported} & trainers == set()


def test_every_folder_is_a_layer_and_has_its_tests():
    folders = {path.parent.name for path in CORE.glob("*/__init__.py")}
    assert folders | {"loop"} == set(LAYERS)
    for layer in LAYERS:
        assert list((ROOT / "tests" / "core" / layer.removeprefix("_")).rglob("test_*.py")), layer


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda path: path.stem)
def test_an_adapter_imports_only_its_interface(adapter):
    imported = core_modules_imported_by(adapting_nodes(adapter))
    imported = {name for name in imported if not name.startswith(f"keepstep.{adapter.name}.")}
    assert "keepstep._session" in imported
    assert imported <= {"keepstep._session", "keepstep._config", "keepstep._patching"}


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda path: path.stem)
def test_an_adapter_names_no_guard_engine_runner_or_coordinator(adapter):
    guards = {kind.__name__ for kind in GUARDS} | {"Guard", "SyncHooks"}
    engines = {kind.__name__ for kind in _engines.ENGINES} | {"Engine", "Topology"}
    inner = {"Runner", "runner", "Coordinator", "coordinator", "Ladder", "ladder", "Window"}
    assert names_in(adapting_nodes(adapter)) & (guards | engines | inner) == set()


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda path: path.stem)
def test_an_adapter_does_not_reach_into_the_session(adapter):
    for node in adapting_nodes(adapter):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("session"):
            assert node.attr in public_members(_session.Session) or "import_module" in ast.unparse(node)


@pytest.mark.parametrize("kind", [_session.Session, _session.Host, _session.Step])
def test_the_interface_is_small(kind):
    assert len(public_members(kind)) <= MOST_MEMBERS, public_members(kind)


def test_keepstep_patches_none_of_its_own_objects():
    own = re.compile(r"(self\.)?_?(self|session|runner|coordinator|passes|window|ladder|guard|host|step)")
    files = [file for folder in [CORE, *ADAPTERS[1:]] for file in files_of(folder)]
    # An engine's folder patches that engine, which has a coordinator of its own.
    for node in nodes_of([file for file in files if "_engines" not in file.parts]):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("wrapped", "replaced", "overridden"):
            assert not own.fullmatch(ast.unparse(node.args[0])), ast.unparse(node)
