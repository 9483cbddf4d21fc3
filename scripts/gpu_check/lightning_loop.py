"""A case under Lightning's Trainer."""

import lightning
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import FSDPStrategy

import cases
from keepstep_lightning import KeepStep
from support import lightning_runs, toy


class Module(lightning_runs.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def on_train_batch_end(self, *_):
        self.net.after_step(self.device)


def lightning_loop(net, engine, placement, device):
    is_stock = engine == "fsdp1" and placement.gpus
    module, nodes = Module(net), placement.world if placement.shares_a_gpu else 1
    lightning.Trainer(
        strategy=FSDPStrategy(auto_wrap_policy={toy.Block}) if is_stock else lightning_runs.strategy(engine),
        devices=placement.world // nodes,
        num_nodes=nodes,
        plugins=[LightningEnvironment()],
        callbacks=[KeepStep()],
        use_distributed_sampler=False,
        **lightning_runs.QUIET | {"accelerator": device.type},
    ).fit(module, toy.loader(cases.STEPS))
    return {name.removeprefix("net."): value for name, value in module.weights.items()}
