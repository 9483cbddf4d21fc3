"""Runs each test on every driver in `support/drivers`, and on each of the driver's engines."""

import importlib
import pkgutil
import zlib

import pytest

from support import devices, drivers


def available(config):
    """Only Composer's environment has Composer. With --full it runs all that its transformers allows."""
    names = [module.name for module in pkgutil.iter_modules(drivers.__path__)]
    if config.getoption("--environment") == "current":
        names.remove("composer_trainer")
    else:
        names.remove("transformers_trainer")
        names = names if config.getoption("--full") else ["composer_trainer"]
    return {name: importlib.import_module(f"support.drivers.{name}") for name in names}


def dealt(engines, names):
    """CI's cases: each engine goes to one trainer, and each trainer gets at least one."""
    trainers = [name for name in names if name != "toy_trainer"]  # it shows the interface, not the engines
    turns = range(max(len(engines), len(trainers))) if trainers else []
    pairs = {(trainers[turn % len(trainers)], engines[turn % len(engines)]) for turn in turns}
    return pairs | {("toy_trainer", engine) for engine in engines if engine == "ddp"}


def dealt_on_the_device(engines, names, test):
    """Each engine runs once, to keep CI short. The test's name picks the trainer that is dealt the first."""
    trainers = [name for name in names if name != "toy_trainer"]
    first = zlib.crc32(test.encode())
    return {(trainers[(first + turn) % len(trainers)], engine) for turn, engine in enumerate(engines)}


def pytest_generate_tests(metafunc):
    """`contract(*engines, needs=...)` names the engines for CI. With --full, `every=True` runs all."""
    mark = metafunc.definition.get_closest_marker("contract")
    is_full = metafunc.config.getoption("--full")
    able = {n: d for n, d in available(metafunc.config).items() if mark.kwargs.get("needs") not in d.LACKS}
    if devices.IS_SIMULATED and not is_full:
        in_ci = dealt_on_the_device(mark.args, able, metafunc.function.__name__)
    else:
        in_ci = dealt(mark.args, able)
    cases = [
        pytest.param(driver, engine, id=f"{name}-{engine}", marks=[pytest.mark.current] * ("zero" in engine))
        for name, driver in able.items()
        for engine in driver.ENGINES
        if (name, engine) in in_ci or (is_full and (engine in mark.args or mark.kwargs.get("every")))
    ]
    metafunc.parametrize(("driver", "engine"), cases)
