"""Runs each test on every driver in `support/drivers`, and on each of the driver's engines."""

import importlib
import pkgutil

import pytest

from support import drivers


def available(config):
    """Only Composer's environment has Composer. With --full it runs all that its transformers allows."""
    names = [module.name for module in pkgutil.iter_modules(drivers.__path__)]
    if config.getoption("--environment") == "current":
        names.remove("composer_trainer")
    else:
        names.remove("transformers_trainer")
        names = names if config.getoption("--full") else ["composer_trainer"]
    return {name: importlib.import_module(f"support.drivers.{name}") for name in names}


def pytest_generate_tests(metafunc):
    """`contract(*engines, needs=...)` names the engines that CI runs. With --full, `every=True` runs all."""
    mark = metafunc.definition.get_closest_marker("contract")
    is_full = metafunc.config.getoption("--full")
    is_whole = mark.kwargs.get("every") and is_full
    cases = [
        pytest.param(driver, engine, id=f"{name}-{engine}", marks=[pytest.mark.current] * ("zero" in engine))
        for name, driver in available(metafunc.config).items()
        for engine in driver.ENGINES
        if (is_whole or engine in mark.args) and mark.kwargs.get("needs") not in driver.LACKS
        if is_full or name != "toy_trainer" or engine == "ddp"  # it shows the interface, not the engines
    ]
    metafunc.parametrize(("driver", "engine"), cases)
