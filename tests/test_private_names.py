"""Every private name of another library is required at start-up, so that none is missed in a failure.

A folder *uses* a name if it reads or sets the attribute, or gives the name to a function that patches it.
It *requires* a name by passing it as a literal to `require` or `require_used`. A literal in `hasattr`, or
in a `getattr` with a default, counts too, because such code does without the name.
"""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = [
    "composer_cb",
    "lightning_cb",
    "transformers_cb",
    "plugins/keepstep/_distributed/c10d",
    "plugins/keepstep/_engines",  # for the files that all engines share
    "plugins/keepstep/_engines/ddp",
    "plugins/keepstep/_engines/fsdp1",
    "plugins/keepstep/_engines/fsdp2",
    "plugins/keepstep/_engines/zero",
    "plugins/keepstep/_guards/elastic_resume",
]

# These functions take an object, and then the name of one of its attributes.
TAKE_A_NAME = {"wrapped", "replaced", "overridden", "intercept", "getattr", "setattr", "delattr"}
# Torch's own modules rely on these attributes of nn.Module and Tensor as much as keepstep does.
STABLE_IN_TORCH = {"_parameters", "_modules", "_backward_hooks", "_post_accumulate_grad_hooks", "_C"}
# Python documents these, despite their underscores.
STABLE_IN_PYTHON = {"_getframe", "_replace", "_asdict", "_fields", "_make"}


def name_of_function(call):
    if isinstance(call.func, ast.Attribute):
        return call.func.attr
    return getattr(call.func, "id", None)


def literal(node):
    """Returns the text of a string literal, and an empty string for any other expression."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return ""


def string_constants(tree):
    """Returns the strings that the module has given names to."""
    assignments = [node for node in tree.body if isinstance(node, ast.Assign)]
    return {ast.unparse(target): literal(node.value) for node in assignments for target in node.targets}


def calls_in(tree):
    """Returns the calls that have a second argument."""
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and len(node.args) >= 2]


def required_in(tree):
    names = set()
    for call in calls_in(tree):
        function = name_of_function(call)
        has_default = function == "getattr" and len(call.args) == 3
        if function in ("require", "require_used", "hasattr") or has_default:
            names.update(literal(call.args[1]).split())
    return names


def used_in(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            names.add(node.attr)
    constants = string_constants(tree)
    for call in calls_in(tree):
        if name_of_function(call) in TAKE_A_NAME:
            argument = call.args[1]
            names.add(constants.get(ast.unparse(argument), literal(argument)))
    return {name for name in names if re.match("_[^_]", name)}


def not_required(sources):
    """Returns the private names that some of these sources use, and that none of them requires."""
    used = set()
    required = STABLE_IN_TORCH | STABLE_IN_PYTHON
    for source in sources:
        tree = ast.parse(source)
        used |= used_in(tree)
        required |= required_in(tree)
    return used - required


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_private_name_is_required(folder):
    sources = [path.read_text() for path in (ROOT / folder).rglob("*.py")]
    assert sources
    assert not_required(sources) == set()


def test_every_engine_is_listed():
    packages = ROOT.glob("plugins/keepstep/_engines/*/__init__.py")
    assert {path.parent.relative_to(ROOT).as_posix() for path in packages} <= set(FOLDERS)


@pytest.mark.parametrize(
    "source",
    [
        "unit._handle",
        "unit._handle = None",
        "self._unit._handle",
        '"""It reads _handle ."""\nunit._handle',
        'NAMES = "_handle"\nrequire(unit, NAMES)\nunit._handle',
        'getattr(unit, "_handle")',
        'wrapped(unit, "_handle", wrapper)',
        'replaced(unit, "_handle", None)',
        'NAME = "_handle"\noverridden(unit, NAME, function)',
    ],
)
def test_a_use_without_a_requirement_is_found(source):
    assert not_required([source]) == {"_handle"}


@pytest.mark.parametrize(
    "requirement",
    [
        'require(unit, "_state _handle")',
        'require_used(unit, "_handle")',
        'hasattr(unit, "_handle")',
        'getattr(unit, "_handle", None)',
    ],
)
def test_a_requirement_covers_the_uses_in_its_folder(requirement):
    assert not_required([requirement, "unit._handle"]) == set()
