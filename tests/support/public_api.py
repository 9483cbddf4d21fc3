"""The public names and signatures, one to a line. `python -m support.public_api PACKAGE...` prints them."""

import importlib
import inspect
import sys


def _signature(function):
    parameters = [
        each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def describe(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, type) and issubclass(value, Exception):
            yield from (f"{package}.{name} is a {base.__name__}" for base in value.__mro__[1:-3])
            continue
        yield f"{package}.{name}{_signature(value)}"
        methods = [each for each in vars(value) if not each.startswith("_")] if name == "Guarded" else []
        for method in methods:
            yield f"{package}.{name}.{method}{_signature(getattr(value, method))}"


if __name__ == "__main__":
    print("\n".join(line for package in sys.argv[1:] for line in describe(package)))
