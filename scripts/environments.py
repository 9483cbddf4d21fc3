"""Builds the project's virtual environments under .venvs/, with only the standard library and pip."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CHECKS = [
    "hatchling",
    "hypothesis",
    "jsonargparse[signatures]",
    "mypy",
    "pytest",
    "pytest-xdist",
    "ruff",
    "torchdata",
]
HUGGING_FACE = ["datasets", "peft", "sentence-transformers", "trl"]
REQUIREMENTS = {
    "current": ["--editable", ".[lightning,transformers,deepspeed]", *HUGGING_FACE, *CHECKS],
    "composer": ["--editable", ".[lightning,composer]", "transformers", *CHECKS],
    "oldest": ["--editable", ".[lightning,transformers,deepspeed]", *HUGGING_FACE, *CHECKS],
    "newest": ["--editable", ".[lightning,transformers,deepspeed]", *HUGGING_FACE, *CHECKS],
    # These hold a tool as its users install it. Their tests add keepstep, from a wheel.
    "axolotl": ["axolotl"],
    "llamafactory": ["llamafactory"],
    "swift": ["ms-swift"],
}


def prepare(name: str) -> Path:
    """Creates or updates an environment, and returns its interpreter."""
    if sys.version_info < (3, 10):  # noqa: UP036 (this runs before pip can check the version)
        sys.exit("keepstep needs Python 3.10 or newer.")
    folder = ROOT / ".venvs" / name
    python = folder / "bin" / "python"
    constraints = ROOT / "constraints" / f"{name}.txt"

    # The stamp holds a digest of all that decides what pip installs, so pip runs only after a change.
    stamp = folder / "installed"
    inputs = [str(ROOT), constraints.read_text(), (ROOT / "pyproject.toml").read_text(), *REQUIREMENTS[name]]
    digest = hashlib.sha256("\n".join(inputs).encode()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return python

    print(f"Installing the '{name}' environment. The first time takes a few minutes.", flush=True)
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    install = [python, "-m", "pip", "install", "--no-compile", "--constraint", constraints]
    result = subprocess.run([*install, *REQUIREMENTS[name]], cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stdout}{result.stderr}\nCould not install the '{name}' environment.")
    stamp.write_text(digest)
    return python


def run(python: Path, *arguments: str, device: str = "cpu", **options) -> subprocess.CompletedProcess:
    """Runs the environment's interpreter in the checkout, as if the environment were activated."""
    path = f"{python.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    # Nothing was compiled at installation, so the modules in use must be cached as they are imported.
    variables = {**os.environ, "PATH": path, "PYTHONDONTWRITEBYTECODE": "", "TEST_DEVICE": device}
    return subprocess.run([python, *arguments], cwd=ROOT, env=variables, **options)
