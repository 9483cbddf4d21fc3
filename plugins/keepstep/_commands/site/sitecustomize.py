"""Python imports this as it starts, because `keepstep run` has put its folder first on PYTHONPATH.

Most processes train nothing, and some belong to another Python, which may be old or lack keepstep. So this
imports nothing that Python has not loaded already, and uses no recent syntax.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# `hooks.install` is given each of these modules as soon as it has been imported.
_WATCHED = (
    "composer.trainer.trainer",
    "torch.distributed.distributed_c10d",
    "transformers.trainer",
)


class _Finder:
    """Finds nothing by itself. It only adds a step to the loading of what the other finders find."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _WATCHED or name in self._searching:
            return None
        import importlib.util

        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_hook(module: "ModuleType") -> None:
            execute(module)
            # One loader may serve many modules, as that of an archive does.
            if module.__name__ == name:
                _hook(module)

        # The loader itself stays, because `inspect` and other tools ask it for the source.
        vars(spec.loader)["exec_module"] = execute_and_hook
        return spec


def _hook(module: "ModuleType") -> None:
    try:
        from keepstep._commands import hooks
    except ImportError as error:
        print(f"keepstep is off in {sys.executable}, which cannot import it: {error}", file=sys.stderr)
        del sys.meta_path[sys.meta_path.index(_finder)]
        return
    hooks.install(module)


# A launcher may have taken PYTHONPATH to this node and no other variable. This value means no options.
os.environ.setdefault("PYTHON_KEEPSTEP_RUN", "{}")
_finder = _Finder()
sys.meta_path.insert(0, _finder)

# The process goes on as if this folder had never been on its path, and so with its own sitecustomize. If it
# has none, Python ignores the ImportError as it always does.
_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _folder]
del sys.modules["sitecustomize"]
__import__("sitecustomize")
