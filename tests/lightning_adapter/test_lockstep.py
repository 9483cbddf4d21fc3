import pytest
import torch

from keepstep_lightning import KeepStep, Lockstep
from support import engines, lightning_runs, ranks, routes, toy
from support.routes import Skipping, routed_batch

ENGINES = engines.cases("ddp", "fsdp1", "fsdp2", "zero2", "zero3")


class Routed(lightning_runs.Module):
    def __init__(self, fault=None):
        super().__init__(fault)
        self.net = Skipping(self.fault)
        self.norms = []

    def validation_step(self, x):
        """Like generation, each rank goes round as often as its data says."""
        for _ in range(1 + int(9 * x[0, 0].sigmoid())):
            x = self(x)

    def on_after_backward(self):
        if self.device_mesh is not None:  # a collective, which needs this rank's gradients complete
            self.norms.append(
                torch.nn.utils.get_total_norm(
                    [p.grad for p in self.parameters() if p.grad is not None]
                ).full_tensor()
            )

    def configure_optimizers(self):
        return routes.decaying_sgd(self.parameters())


def loader(steps):
    return torch.utils.data.DataLoader([routed_batch(step) for step in range(steps)], batch_size=None)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("world", "callback"), [(2, KeepStep), (3, Lockstep)])
@pytest.mark.in_ci(world=[2], engine=["fsdp2", "zero2"])
def test_gradient_hooks_generation_and_saving_after_skipped_layers(engine, world, callback):
    def case():
        lightning_runs.let_fsdp1_save_on_cpu()
        block = next(i for i in range(3) if routed_batch(5, 1)[0, i] > 0)
        module = Routed(toy.Fault("forward", 5, block) if callback is KeepStep else None)
        trainer = lightning_runs.trainer(engine, [callback()], val_check_interval=3, num_sanity_val_steps=1)
        trainer.fit(module, loader(8), loader(3))
        trainer.save_checkpoint("saved")
        return module.weights

    expected = routes.reference(engine, Skipping(), 8, world, data=routed_batch)
    toy.assert_same(ranks.run(case, world), expected, "net.")
