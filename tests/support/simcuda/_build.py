"""Compiles the extension on first use. Nothing here imports torch, which must be loaded after it.

Run as a script, it builds the extension ahead of its use.
"""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
CACHE = Path(__file__).resolve().parents[3] / ".cache" / "simcuda"
# Optimizing would double the time of the build, and the kernels themselves are torch's own.
FLAGS = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC"]


def torch_folder() -> Path:
    return Path(importlib.util.find_spec("torch").origin).parent


def unavailable(reason: str) -> ImportError:
    """A caller that may do without the device tells this error from a broken build by its name."""
    return ImportError(f"The simulated CUDA device {reason}.", name="simulated device")


def library() -> Path:
    """The extension for these sources and this interpreter's torch, which is built unless it is cached."""
    if sys.platform != "linux":
        raise unavailable("runs only on Linux")
    if (torch_folder() / "lib" / "libtorch_cuda.so").exists():
        raise unavailable("needs a CPU build of torch, and this is a CUDA build")
    path = CACHE / _digest() / "_simcuda.so"
    if path.exists():
        return path
    if shutil.which("g++") is None:
        raise unavailable("is built with g++, which is not on the PATH")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name("lock"), "w") as lock:
        # Of several processes that start at once, one builds and the others wait for it.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _compile(path)
    return path


def _digest() -> str:
    # The library records where torch's own libraries are, so it serves one installation only.
    facts = [importlib.metadata.version("torch"), str(torch_folder()), sys.version, *FLAGS]
    for source in sorted(SOURCES.iterdir()):
        facts.append(source.read_text())
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()[:16]


def _compile(path: Path) -> None:
    print("Building the simulated CUDA device. It takes about half a minute.", file=sys.stderr, flush=True)
    libraries = torch_folder() / "lib"
    unfinished = path.with_suffix(".partial")
    command = [
        "g++",
        *FLAGS,
        f"-I{torch_folder() / 'include'}",
        f"-I{sysconfig.get_paths()['include']}",
        SOURCES / "module.cpp",
        f"-o{unfinished}",
        f"-L{libraries}",
        f"-Wl,-rpath,{libraries}",
        "-ltorch_cpu",
        "-lc10",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise ImportError(f"{result.stderr[-4000:]}\ng++ could not build the simulated CUDA device.")
    unfinished.rename(path)


if __name__ == "__main__":
    library()
