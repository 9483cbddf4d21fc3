"""Runs the start-up probes of every guard on a tiny model, in a process group of one."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import io
import logging
import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from keepstep._distributed.c10d.log import CollectiveLog
from keepstep._engines import slots
from keepstep._engines.choice import find_engine
from keepstep._engines.fsdp1 import FSDP1
from keepstep._engines.stand_ins.choice import find_stand_in
from keepstep._engines.zero_state import ZeroState
from keepstep._tree import ModuleTree

_TESTED = {
    "torch": "2.7, 2.13, 2.16",
    "lightning": "2.6",
    "pytorch-lightning": "2.6",
    "mosaicml": "0.32",
    "deepspeed": "0.20",
}
_ENGINE = "the engine itself"
_ADAPTERS = {
    "Lightning": ("keepstep_lightning", "lightning", "pytorch_lightning"),
    "Composer": ("keepstep_composer", "composer"),
}


def _zero(stage: int, model: nn.Module) -> Any:
    deepspeed = importlib.import_module("deepspeed")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would need a compiler
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    config |= {"zero_optimization": {"stage": stage, "reduce_bucket_size": 100}}  # type: ignore[dict-item]
    return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[0]


_WRAP: dict[str, Callable[[nn.Module], Any]] = {
    "DDP": nn.parallel.DistributedDataParallel,
    "FSDP1": partial(FullyShardedDataParallel, device_id=torch.device("cpu")),
    "FSDP2": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (1,))),
    **{f"ZeRO-{stage}": partial(_zero, stage) for stage in (1, 2, 3)},
}


def _problem(probe: Callable[[], object]) -> str | None:
    try:
        probe()
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None


def _observe() -> None:
    log = CollectiveLog()
    log.install()
    log.uninstall()


def _probe_adapter(package: str) -> None:
    importlib.import_module(f"{package}._probe").probe()


def _probe_engine(name: str) -> dict[str, str | None]:
    wrapped: list[Any] = []
    if problem := _problem(lambda: wrapped.append(_WRAP[name](nn.Linear(2, 2)))):
        return {_ENGINE: problem}
    model, names = wrapped[0], ModuleTree(wrapped[0]).names

    def split() -> None:
        engine = find_engine(model)
        engine.check_splitting()
        engine.prepare(training=True)
        engine.reset(training=True)

    def stand_in() -> None:
        if isinstance(engine := find_engine(model), FSDP1):
            engine.pretend_sharded()
        with contextlib.ExitStack() as cleanup:
            find_stand_in(engine, names).install(cleanup)

    observing = _problem(_observe)
    found = {
        "AutoMicrobatch": observing or _problem(split),
        "Lockstep": observing or _problem(stand_in),
        "HangReport": observing,
    }
    found["ParameterGuard"] = _problem(lambda: slots.slots(find_engine(model), names))
    if name.startswith("ZeRO"):
        found["ElasticResume"] = _problem(lambda: list(ZeroState(model).flats()))
    return found


def _version(package: str) -> str:
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
    is_tested = ".".join(version.split(".")[:2]) in _TESTED[package].split(", ")
    return version if is_tested else f"{version} (tested: {_TESTED[package]})"


def report() -> tuple[list[str], bool]:
    """The lines to print, and whether everything that is installed works."""
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    lines, all_work = [*(f"{package:19}{_version(package)}" for package in _TESTED), ""], True
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.INFO)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
        for trainer, (adapter, *packages) in _ADAPTERS.items():
            is_installed = any(map(importlib.util.find_spec, packages))
            problem = _problem(partial(_probe_adapter, adapter)) if is_installed else None
            all_work &= problem is None
            works = f"not the guards that take over its loops: {problem}" if problem else "all guards work"
            lines.append(f"{trainer:11}{works if is_installed else 'not installed'}")
        for name in _WRAP:
            if name.startswith("ZeRO") and not importlib.util.find_spec("deepspeed"):
                lines.append(f"{name:11}needs DeepSpeed, which is not installed")
                continue
            found = _probe_engine(name)
            if problem := found.get(_ENGINE):
                lines.append(f"{name:11}cannot start: {problem}")
                all_work = False
                continue
            working = [
                "TrainMode",
                "LossCycleGuard",
                *(guard for guard, problem in found.items() if not problem),
            ]
            lines.append(f"{name:11}{', '.join(working)}")
            lines += [f"{'':11}not {guard}: {problem}" for guard, problem in found.items() if problem]
            all_work &= not any(found.values())
        dist.destroy_process_group()
    return lines, all_work
