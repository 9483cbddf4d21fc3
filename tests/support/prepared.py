"""accelerate and Fabric with each real engine, on the ranks of a test."""

import os
from unittest import mock

import torch

from support import devices, engines, ranks, toy

ENGINES = [None, "ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"]


def world_of(engine):
    if engine is None:
        return 1
    return 2


def accelerator_for(engine, accumulate=1, precision="no", clip=None, unit="Block", zero=None, **options):
    """`engine` is None for one process. Under DeepSpeed, `clip` goes into the config."""
    import accelerate

    import transformers_on_cpu

    if engine is None:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            os.environ.pop(name, None)
    is_on_cpu = bool(transformers_on_cpu.arguments())
    options |= {"gradient_accumulation_steps": accumulate, "mixed_precision": precision}
    if engine in ("zero1", "zero2", "zero3"):
        # As in transformers' own set-up for CPU ranks. A later call makes another accelerator on them.
        accelerate.state.AcceleratorState._reset_state()
        accelerate.PartialState(cpu=is_on_cpu).distributed_type = accelerate.DistributedType.DEEPSPEED
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        config = engines.zero_config(int(engine[-1])) | {"gradient_accumulation_steps": accumulate}
        config |= {"gradient_clipping": clip or 0.0} | (zero or {})
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
        return accelerate.Accelerator(deepspeed_plugin=plugin, **options)
    if engine in ("fsdp1", "fsdp2"):
        if is_on_cpu:
            transformers_on_cpu.allow_fsdp()
        options["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=int(engine[-1]),
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=[unit],
            sync_module_states=False,
            **{"use_orig_params": True} if engine == "fsdp1" else {},
        )
    accelerator = accelerate.Accelerator(cpu=is_on_cpu, **options)
    if is_on_cpu and precision == "fp16":
        # accelerate has a scaler only on a device. This one is so large that the first steps overflow.
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=2)
    return accelerator


def fabric_for(engine, precision="32-true", zero=None):
    from lightning.fabric import Fabric, strategies
    from lightning.fabric.plugins import MixedPrecision
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    kind = devices.TYPE
    options = {"accelerator": kind, "devices": ranks.world_size(), "precision": precision, "plugins": []}
    if precision == "16-mixed" and kind == "cpu":
        # Fabric would fall back to bfloat16 on a CPU.
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=2)
        options["plugins"].append(MixedPrecision(options.pop("precision"), "cpu", scaler))
    if engine is not None:
        options["plugins"].append(TorchElasticEnvironment())
        options["strategy"] = _strategy(engine, strategies, zero or {})
    with mock.patch("lightning.fabric.connector._Connector._check_strategy_and_fallback", lambda _: None):
        fabric = Fabric(**options)
    fabric.launch()
    return fabric


def _strategy(engine, strategies, zero):
    if engine == "ddp":
        return strategies.DDPStrategy()
    if engine == "fsdp2":
        return strategies.ModelParallelStrategy(
            lambda model, mesh: engines.shard(model, mesh=mesh["data_parallel"]),
            data_parallel_size=ranks.world_size(),
            tensor_parallel_size=1,
        )
    if engine == "fsdp1":

        class FSDP(strategies.FSDPStrategy):
            def setup_module(self, module):
                return engines.wrap("fsdp1", module)[0]

        return FSDP()

    import on_cpu

    on_cpu.import_deepspeed()

    class DeepSpeed(strategies.DeepSpeedStrategy):
        def setup_environment(self):
            # Its own method adds only checks for CUDA.
            self.parallel_devices = [torch.device("cpu", index) for index in range(ranks.world_size())]
            strategies.DDPStrategy.setup_environment(self)

    return DeepSpeed(config=engines.zero_config(int(engine[-1])) | zero)


def rows(batches):
    """So many batches for each rank, of which the last is short."""
    count = (batches * toy.BATCH - 2) * ranks.world_size()
    return torch.randn(count, toy.WIDTH, generator=torch.Generator().manual_seed(1))


def weights(model):
    return engines.full_weights(getattr(model, "_forward_module", model))


def assert_equal(found, expected):
    assert expected
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
