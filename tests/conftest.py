import contextlib
import functools
import gc
import importlib
import os
import sys
import threading
import warnings
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest

# The simulated device must be loaded before torch.
WHY_NOT_SIMULATED = None
if os.environ.get("TEST_DEVICE", "cpu") not in ("cpu", "simulated"):
    raise pytest.UsageError(f"TEST_DEVICE must be cpu or simulated, not {os.environ['TEST_DEVICE']!r}.")
if os.environ.get("TEST_DEVICE") == "simulated":
    try:
        importlib.import_module("support.simcuda").stay_forkable()
    except ImportError as error:
        if error.name != "simulated device" or os.environ.get("CI"):
            raise
        WHY_NOT_SIMULATED = str(error)

import torch  # noqa: E402

from support import commands, devices  # noqa: E402

# The folders that run on the simulated device. The first runs nowhere else.
SIMULATED = ["simulated", "contract"]

# The rest is about the core or the examples, which are written for the newest releases.
ON_THE_OLDEST_STACK = [
    "contract",
    "core/loop",
    "lightning_adapter",
    "transformers_adapter",
    "test_older_releases.py",
]

FRAMEWORKS = {
    "current": [
        "lightning",
        "pytorch_lightning",
        "deepspeed",
        "peft",
        "transformers",
        "sentence_transformers",
        "keepstep_transformers",
    ],
    "composer": ["lightning", "pytorch_lightning", "composer"],
}
# What each forked rank would otherwise import for itself, which took half of its time.
LAZY = {
    "current": [
        "torch._inductor.compile_fx",
        "deepspeed.comm.mori",
        "deepspeed.module_inject.auto_ep_config",
        "deepspeed.module_inject.auto_ep_layer",
        "deepspeed.runtime.determinism",
        "deepspeed.runtime.quantization.config",
        "deepspeed.runtime.superoffload.superoffload_stage3",
        "deepspeed.runtime.zero.muon.muon_optimizer",
    ],
    "composer": ["composer.algorithms", "keepstep_composer._job"],
    "all": [
        "keepstep_lightning._job",
        "torch.distributed.algorithms.ddp_comm_hooks",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp.sharded_grad_scaler",
    ],
}


def pytest_addoption(parser):
    parser.addoption("--environment", choices=list(FRAMEWORKS), default="current")
    parser.addoption(
        "--full",
        action="store_true",
        help="runs whole matrices, and the core and Lightning on Composer's torch",
    )
    parser.addoption(
        "--oldest",
        action="store_true",
        help="without --full, runs only the contract suite and the tests that are marked `oldest`",
    )
    parser.addoption("--in-place", action="store_true", help="starts no interpreter for `own_process` tests")


def pytest_configure(config):
    """Imports everything once, so that forked ranks start fast and a missing framework is an error."""
    config.addinivalue_line(
        "markers", "oldest(parameter=values): CI runs these cases on the oldest stack too"
    )
    if WHY_NOT_SIMULATED:
        pytest.exit(f"Skipped all tests on the simulated device. {WHY_NOT_SIMULATED}", returncode=0)
    warnings.filterwarnings("ignore", "`torch.jit.script", DeprecationWarning)
    environment = config.getoption("--environment")
    if environment == "current" and not devices.IS_SIMULATED:
        importlib.import_module("on_cpu").import_deepspeed()
    for name in FRAMEWORKS[environment]:
        importlib.import_module(name)
    for name in LAZY[environment] + LAZY["all"]:
        with contextlib.suppress(ModuleNotFoundError):  # An older release has only some of them.
            importlib.import_module(name)
    registry = importlib.import_module("lightning.fabric.utilities.registry")
    registry.entry_points = functools.cache(registry.entry_points)  # each Trainer would read every package
    registry.entry_points(group="lightning.pytorch.callbacks_factory")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--oldest"):
        kept = [Path(__file__).parent / name for name in ON_THE_OLDEST_STACK]
        if any(path.is_relative_to(collection_path) or collection_path.is_relative_to(path) for path in kept):
            return None
        return True
    if collection_path.parent == Path(__file__).parent:
        if devices.IS_SIMULATED and collection_path.name not in SIMULATED:
            return True
        if not devices.IS_SIMULATED and collection_path.name == "simulated":
            return True
    folders = {"composer_adapter": "composer", "integrations": "current", "transformers_adapter": "current"}
    if not config.getoption("--full"):
        folders |= {"core": "current", "lightning_adapter": "current"}
    only_for = folders.get(collection_path.name)
    return True if only_for not in (None, config.getoption("--environment")) else None


def is_selected(item, config):
    if any(item.get_closest_marker(name) for name in FRAMEWORKS if name != config.getoption("--environment")):
        return False
    if config.getoption("--full"):
        return True
    if config.getoption("--oldest") and item.path.parent.name != "contract":
        oldest = item.get_closest_marker("oldest")
        return oldest is not None and is_among(item, oldest)
    if (in_ci := item.get_closest_marker("in_ci")) is None:
        return not item.get_closest_marker("full_only")
    return is_among(item, in_ci)


def is_among(item, mark):
    return all(item.callspec.params[name] in values for name, values in mark.kwargs.items())


def pytest_collection_modifyitems(config, items):
    deselected = [item for item in items if not is_selected(item, config)]
    config.hook.pytest_deselected(items=deselected)
    items[:] = [item for item in items if item not in deselected]
    gc.freeze()  # keeps collections in the forked ranks short


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs an `own_process` test in a new interpreter.

    A worker keeps memory that earlier tests have freed, and so do its forks. They reuse it without growing,
    so a limit on their size gives them more room than it says, by as much as 130 MB.
    """
    config = pyfuncitem.config
    if not pyfuncitem.get_closest_marker("own_process") or config.getoption("--in-place"):
        return None
    options = ["--in-place", "--full", f"--environment={config.getoption('--environment')}"]
    output = commands.in_a_new_interpreter("-m", "pytest", *options, config.rootpath / pyfuncitem.nodeid)
    assert "1 passed" in output, output
    return True


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Each recovery collects garbage, which would take longer with all that earlier modules have cached."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def caplog(caplog):
    """Leaves out the line that says keepstep is on, so that a test can ask for silence."""

    def is_other(record):
        return record.name != "keepstep.on"

    caplog.handler.addFilter(is_other)
    yield caplog
    caplog.handler.removeFilter(is_other)


@pytest.fixture
def python(request):
    return commands.in_a_new_interpreter if request.config.getoption("--full") else commands.in_a_fork


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Discovery is off, so that controls really run without keepstep. Nothing may leak."""
    monkeypatch.setenv("KEEPSTEP", "off")
    monkeypatch.chdir(tmp_path)
    # keepstep searches the heap, where it would find the optimizers and models of earlier tests.
    gc.collect()
    yield
    # accelerate keeps its set-up in a global, from which a later test's ranks would each learn to run alone.
    if accelerate := sys.modules.get("accelerate.state"):
        accelerate.AcceleratorState._reset_state(reset_partial_state=True)
    assert not torch.nn.modules.module._global_module_registration_hooks
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("keepstep")]
