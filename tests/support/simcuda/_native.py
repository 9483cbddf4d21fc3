"""Loads the extension, and torch after it."""

import ctypes
import importlib
import importlib.util
import sys

from support.simcuda import _build


def _load():
    if "torch" in sys.modules:
        raise ImportError(
            "Import simcuda before torch, which looks for its CUDA hooks only once. "
            "Under pytest, set TEST_DEVICE=simulated."
        )
    path = _build.library()

    # Loading the library registers the device. Its Python module needs torch's types, so it comes last.
    ctypes.CDLL(str(_build.torch_folder() / "lib" / "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(path))
    importlib.import_module("torch")
    specification = importlib.util.spec_from_file_location("_simcuda", path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


native = _load()
