"""Reads the TOML file of `keepstep run --config`, whose keys are the options of `KeepStep`."""

import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from keepstep._base_errors import ConfigurationError
from keepstep._config import bundle, declared_guards, option_of
from keepstep._report import suggestion

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read(path: Path) -> dict[str, object]:
    """Returns the options, checked, so that a mistake shows before any process has been started."""
    try:
        # Some editors begin a file with a byte order mark, which TOML does not allow.
        document = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigurationError(
            f"{path} is not valid TOML in UTF-8: {error}. It must hold keepstep's options. "
            "A --config that is meant for the command goes after the command's name."
        ) from None
    try:
        options = _options_in(document)
        bundle(options)
    except ConfigurationError as error:
        raise ConfigurationError(f"{path}: {error}") from None
    return options


def _options_in(document: Mapping[str, object]) -> dict[str, object]:
    declarations = {option_of(guard): declaring for guard, declaring in declared_guards().items()}
    parameters = {option: inspect.signature(kind).parameters for option, kind in declarations.items()}
    options = _respelt(document, declarations)
    for option, value in options.items():
        if option not in declarations:
            raise ConfigurationError(f"there is no guard {option!r}. {_hint(option, parameters)}")
        if isinstance(value, dict):
            options[option] = _arguments_in(value, parameters[option])
    return options


def _hint(wrong: str, parameters: Mapping[str, Mapping[str, object]]) -> str:
    for option, arguments in parameters.items():
        if wrong in arguments:
            return f"Put it under a line [{option}]."
    return suggestion(wrong, parameters)


def _arguments_in(table: Mapping[str, object], known: Mapping[str, inspect.Parameter]) -> dict[str, object]:
    arguments = _respelt(table, known)
    for name, value in arguments.items():
        if value is False and name in known and known[name].annotation is not bool:
            # TOML has no None.
            arguments[name] = None
        elif name.endswith("_dir") and isinstance(value, str) and value:
            # The job may run in another directory than the command does.
            arguments[name] = os.path.abspath(os.path.expanduser(value))
    return arguments


def _respelt(table: Mapping[str, object], names: Iterable[str]) -> dict[str, object]:
    """Spells each key as its name is, so that HangReport and hang-report both mean hang_report."""
    by_letters = {_letters(name): name for name in names}
    respelt = {}
    for key, value in table.items():
        name = by_letters.get(_letters(key), key)
        if name in respelt:
            raise ConfigurationError(f"{name} is given twice.")
        respelt[name] = value
    return respelt


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
