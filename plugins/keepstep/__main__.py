"""`python -m keepstep check` runs each guard's start-up probes on a tiny model, in a process group of one."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import io
import logging
import os
import sys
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
from keepstep._engines import ENGINES, find_engine
from keepstep._engines.zero.state import ZeroState
from keepstep._guards.health_check.clipping import guarding_clips
from keepstep._tree import ModuleTree

_TESTED = {"torch": "2.7, 2.13, 2.16", "lightning": "2.6", "pytorch-lightning": "2.6"}
_TESTED |= {"mosaicml": "0.32", "deepspeed": "0.20", "transformers": "5.27", "accelerate": "1.16"}
_ENGINE = "the engine itself"
_TRAINERS = {"Lightning": ["lightning", "pytorch_lightning"], "Composer": ["composer"]}
_TRAINERS |= {"transformers": ["transformers"]}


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
    (log := CollectiveLog(0, 1)).install()
    log.uninstall()


def _probe_adapter(trainer: str) -> None:
    module = "_upstream" if trainer == "transformers" else "_host"
    importlib.import_module(f"keepstep_{trainer.lower()}.{module}").probe()


def _probe_engine(name: str) -> dict[str, str | None]:
    wrapped: list[Any] = []
    if problem := _problem(lambda: wrapped.append(_WRAP[name](nn.Linear(2, 2)))):
        return {_ENGINE: problem}
    model, names = wrapped[0], ModuleTree(wrapped[0]).names

    def reset() -> None:
        engine = find_engine(model)
        engine.check_reset(training=True)
        engine.prepare(training=True)
        engine.reset(training=True)

    def stand_in() -> None:
        with contextlib.ExitStack() as cleanup:
            ENGINES[type(engine := find_engine(model))](engine, names, cleanup)

    def clip() -> None:
        with guarding_clips(find_engine(model)):
            pass

    observing = _problem(_observe)
    found = {"AutoMicrobatch": observing or _problem(reset), "Lockstep": observing or _problem(stand_in)}
    found |= {"HangReport": observing, "ParameterGuard": _problem(lambda: find_engine(model).slots(names))}
    found["HealthCheck"] = _problem(clip)
    if name.startswith("ZeRO"):
        found["ElasticResume"] = _problem(ZeroState(model).probe)
    return found


def _version(package: str) -> str:
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
    is_tested = ".".join(version.split(".")[:2]) in _TESTED[package].split(", ")
    return version if is_tested else f"{version} (tested: {_TESTED[package]})"


def _report() -> tuple[list[str], bool]:
    """The lines to print, and whether everything that is installed works."""
    lines, problems = [*(f"{package:19}{_version(package)}" for package in _TESTED), ""], list[str | None]()
    for trainer, packages in _TRAINERS.items():
        works = "not installed"
        if any(map(importlib.util.find_spec, packages)):
            problem = _problem(partial(_probe_adapter, trainer))
            # Beside another trainer, transformers is mostly there for its models.
            problems += [] if trainer == "transformers" and problems else [problem]
            off = "no guard works" if trainer == "transformers" else "not the guards that take over its loops"
            works = f"{off}: {problem}" if problem else "all guards work"
        lines.append(f"{trainer:10} {works}")
    for name in _WRAP:
        if name.startswith("ZeRO") and not importlib.util.find_spec("deepspeed"):
            lines.append(f"{name:11}needs DeepSpeed, which is not installed")
            continue
        problems += (found := _probe_engine(name)).values()
        if _ENGINE in found:
            lines.append(f"{name:11}cannot start: {found[_ENGINE]}")
            continue
        working = ["TrainMode", "LossCycleGuard", *(guard for guard in found if not found[guard])]
        working += ["ExactResume"]
        lines.append(f"{name:11}{', '.join(working)}")
        lines += [f"{'':11}not {guard}: {problem}" for guard, problem in found.items() if problem]
    return lines, not any(problems)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m keepstep", description=__doc__)
    parser.add_argument("command", choices=["check"])
    parser.parse_args()
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
        report, all_work = _report()
        dist.destroy_process_group()
    print("\n".join(report))
    sys.exit(not all_work)
