import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ["keepstep", "keepstep_composer", "keepstep_lightning", "keepstep_transformers"]
USE = """
import sys, keepstep, keepstep.loop
assert not {"lightning", "pytorch_lightning", "composer", "deepspeed", "transformers"} & set(sys.modules)
import lightning, keepstep_lightning
callbacks = lightning.Trainer(callbacks=[keepstep_lightning.KeepStep()], logger=False).callbacks
print(keepstep.__file__, sum("keepstep" in type(callback).__module__ for callback in callbacks))
"""


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.current
def test_a_wheel_built_from_a_git_url_works_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    site = tmp_path / "site"
    for name in ("plugins", "composer_cb", "lightning_cb", "transformers_cb"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        call(*git, *command)
    pip = [sys.executable, "-m", "pip"]
    call(*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", f"git+{source.as_uri()}")
    call(*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("keepstep-*.whl"))

    assert sorted(marker.parent.name for marker in site.glob("*/py.typed")) == PACKAGES
    assert list(site.glob("keepstep-*/licenses/LICENSE"))
    used = call(sys.executable, "-c", USE, env=os.environ | {"PYTHONPATH": str(site), "KEEPSTEP": "all"})
    assert used.split() == [str(site / "keepstep" / "__init__.py"), "2"]


def test_check_tells_which_guards_work(python, pytestconfig):
    output = python("-m", "keepstep", "check")
    is_old = pytestconfig.getoption("--environment") == "composer"
    assert ("transformers 4.53.3 is not supported" if is_old else "transformers all guards work") in output
    assert "Lightning  all guards work" in output and "not installed" in output
    assert "FSDP2      TrainMode, LossCycleGuard, AutoMicrobatch, Lockstep, HangReport" in output
