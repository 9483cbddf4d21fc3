"""`keepstep check` runs each guard's start-up checks on a tiny model, in a process group of one."""

import contextlib
import importlib.metadata
import importlib.util
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from keepstep._distributed import require_c10d
from keepstep._engines import ENGINES, find_engine
from keepstep._engines.zero.state import ZeroState
from keepstep._guards.health_check.clipping import guarding_clips
from keepstep._tree import ModuleTree

# These are the oldest and the newest release of each library on which the tests have passed.
_TESTED_VERSIONS = {
    "torch": ("2.7", "2.16"),
    "lightning": ("2.4", "2.6"),
    "pytorch-lightning": ("2.4", "2.6"),
    "mosaicml": ("0.32", "0.32"),
    "deepspeed": ("0.18", "0.20"),
    "transformers": ("4.57", "5.27"),
    "accelerate": ("1.11", "1.16"),
    "trl": ("0.24", "1.20"),
    "peft": ("0.18", "0.22"),
}


@dataclass
class _Report:
    """The lines to print, and whether everything that is installed works."""

    lines: list[str] = field(default_factory=list)
    all_work: bool = True

    def add(self, subject: str, text: str) -> None:
        self.lines.append(f"{subject:10} {text}")

    def add_problem(self, subject: str, text: str) -> None:
        self.add(subject, text)
        self.all_work = False


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _problem(check: Callable[[], object]) -> str | None:
    """Runs a check, and returns the first line of its error, if it raises one."""
    try:
        check()
    except Exception as error:
        return _describe(error)
    return None


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _version(package: str) -> str:
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
    oldest, newest = _TESTED_VERSIONS[package]
    if _major_and_minor(oldest) <= _major_and_minor(version) <= _major_and_minor(newest):
        return version
    if oldest == newest:
        return f"{version} (tested: {oldest})"
    return f"{version} (tested: {oldest} to {newest})"


def _major_and_minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _check_adapter(module: str) -> None:
    importlib.import_module(module).require_names()


def _report_trainers(report: _Report) -> None:
    has_lightning = _is_installed("lightning") or _is_installed("pytorch_lightning")
    has_composer = _is_installed("composer")
    for trainer, is_installed, module in (
        ("Lightning", has_lightning, "keepstep_lightning._upstream"),
        ("Composer", has_composer, "keepstep_composer._upstream"),
    ):
        if not is_installed:
            report.add(trainer, "not installed")
        elif problem := _problem(partial(_check_adapter, module)):
            report.add_problem(trainer, f"not the guards that take over its loops: {problem}")
        else:
            report.add(trainer, "all guards work")

    if not _is_installed("transformers"):
        report.add("transformers", "not installed")
    elif problem := _problem(partial(_check_adapter, "keepstep_transformers._upstream")):
        report.add("transformers", f"no guard works: {problem}")
        # Beside another trainer, transformers is mostly there for its models, so that is no failure.
        if not (has_lightning or has_composer):
            report.all_work = False
    else:
        report.add("transformers", "all guards work")


def _under_fsdp2(model: nn.Module) -> nn.Module:
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    return model


def _under_zero(stage: int, model: nn.Module) -> nn.Module:
    deepspeed = importlib.import_module("deepspeed")
    # Building this operator would need a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100},
    }
    optimizer = torch.optim.SGD(model.parameters())
    engine: nn.Module = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    return engine


_ENGINES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "DDP": nn.parallel.DistributedDataParallel,
    "FSDP1": partial(FullyShardedDataParallel, device_id=torch.device("cpu")),
    "FSDP2": _under_fsdp2,
    "ZeRO-1": partial(_under_zero, 1),
    "ZeRO-2": partial(_under_zero, 2),
    "ZeRO-3": partial(_under_zero, 3),
}


def _check_reset(model: nn.Module) -> None:
    require_c10d()
    engine = find_engine(model)
    engine.check_reset(training=True)
    engine.prepare(training=True)
    engine.reset(training=True)


def _check_stand_in(model: nn.Module) -> None:
    require_c10d()
    engine = find_engine(model)
    with contextlib.ExitStack() as cleanup:
        ENGINES[type(engine)](engine, ModuleTree(model).names, cleanup)


def _check_slots(model: nn.Module) -> None:
    find_engine(model).slots(ModuleTree(model).names)


def _check_clipping(model: nn.Module) -> None:
    with guarding_clips(find_engine(model)):
        pass


def _report_engine(report: _Report, name: str) -> None:
    is_zero = name.startswith("ZeRO")
    if is_zero and not _is_installed("deepspeed"):
        report.add(name, "needs DeepSpeed, which is not installed")
        return
    try:
        model = _ENGINES[name](nn.Linear(2, 2))
    except Exception as error:
        report.add_problem(name, f"cannot start: {_describe(error)}")
        return

    # A guard that has no check here relies on no private name of an engine.
    problems = {
        "TrainMode": None,
        "LossCycleGuard": None,
        "AutoMicrobatch": _problem(partial(_check_reset, model)),
        "Lockstep": _problem(partial(_check_stand_in, model)),
        "HangReport": _problem(require_c10d),
        "ParameterGuard": _problem(partial(_check_slots, model)),
        "HealthCheck": _problem(partial(_check_clipping, model)),
    }
    if is_zero:
        problems["ElasticResume"] = _problem(ZeroState(model).require_names)
    problems["ExactResume"] = None

    report.add(name, ", ".join(guard for guard, problem in problems.items() if problem is None))
    for guard, problem in problems.items():
        if problem is not None:
            report.add_problem("", f"not {guard}: {problem}")


def _check() -> _Report:
    report = _Report()
    for package in _TESTED_VERSIONS:
        report.lines.append(f"{package:19}{_version(package)}")
    report.lines.append("")
    _report_trainers(report)
    for name in _ENGINES:
        _report_engine(report, name)
    return report


def main() -> None:
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    # The engines log, warn and print as they start, which would bury the report.
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
        report = _check()
        dist.destroy_process_group()
    print("\n".join(report.lines))
    sys.exit(not report.all_work)
