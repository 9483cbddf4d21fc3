"""What the tests need in order to run on older releases of the Hugging Face libraries, as on the newest."""

import dataclasses
import functools
import importlib.metadata

import pytest
from packaging.version import Version


def is_before(distribution, release):
    """False if it is not installed, since a test that needs it is then left out anyway."""
    try:
        return Version(importlib.metadata.version(distribution)) < Version(release)
    except importlib.metadata.PackageNotFoundError:
        return False


def needs(distribution, release, feature):
    """Marks a test of something that older releases do not have."""
    reason = f"{distribution} has {feature} from {release}"
    return pytest.mark.skipif(is_before(distribution, release), reason=reason)


def control_engine(engine):
    """The engine for a run without keepstep that accumulates. Early ZeRO-2 would drop most of each window."""
    if engine == "zero2" and is_before("deepspeed", "0.18.3"):
        return "zero1"
    return engine


def drops_updates(engine):
    """Whether the engine leaves out an update that is not finite, with no loss scaler."""
    return engine.startswith("zero") and not is_before("deepspeed", "0.20")


def renamed(kind, options):
    """Returns options of the TrainingArguments `kind`, under the names that this release has for them."""
    fields = {field.name for field in dataclasses.fields(kind)}
    options = dict(options)
    for name in ("activation_checkpointing", "activation_checkpointing_kwargs"):
        if name in options and name not in fields:
            options[name.replace("activation", "gradient")] = options.pop(name)
    if "train_sampling_strategy" in options and "train_sampling_strategy" not in fields:
        options["group_by_length"] = options.pop("train_sampling_strategy") == "group_by_length"
    return options


@functools.cache
def mend_trl():
    """TRL 0.24's DPO and GRPO cannot even be imported under transformers 5, with keepstep or without."""
    if not is_before("trl", "0.29"):
        return
    import transformers
    from trl import import_utils

    # It takes a tuple that says "not installed" for a yes.
    for name, value in list(vars(import_utils).items()):
        if name.endswith("_available") and isinstance(value, tuple):
            setattr(import_utils, name, value[0])
    transformers.PreTrainedModel.warnings_issued = {}


def skip_if_control_is_wrong(engine):
    """For a test whose control must accumulate on the same engine."""
    if control_engine(engine) != engine:
        pytest.skip("Without keepstep, this release of the engine loses gradients.")
