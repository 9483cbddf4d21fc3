import pytest
import torch
from composer import Evaluator

from keepstep_composer import KeepStep, Lockstep
from support import composer_runs, ranks, routes, toy
from support.routes import Skipping, routed_batch


class Routed(composer_runs.Model):
    def __init__(self, fault=None):
        super().__init__(fault)
        self.net = Skipping(self.fault)
        self.second = Skipping(seed=1)

    def forward(self, x):
        """Some ranks skip the whole of the second wrapped child."""
        return self.net(x) + (self.second(x) if x[0, 0] > x[0, 1] else 0)


def loader(steps):
    data = torch.cat([routed_batch(step) for step in range(steps)])
    return composer_runs.local_loader(data)


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize(("world", "callback"), [(2, KeepStep), (3, Lockstep)])
@pytest.mark.in_ci(world=[2], engine=["fsdp1", "fsdp2"])
def test_ranks_skip_a_whole_child_that_composer_has_sharded_on_its_own(engine, world, callback):
    def case():
        model = Routed(toy.Fault("loss", 5) if callback is KeepStep else None)
        options = {"train_dataloader": loader(8), "optimizers": routes.decaying_sgd(model.parameters())}
        evaluator = Evaluator(label="val", dataloader=loader(2), eval_interval="3ba")
        trainer = composer_runs.trainer(engine, [callback()], model, eval_dataloader=evaluator, **options)
        trainer.fit()
        return composer_runs.weights(trainer)

    expected = routes.reference(engine, Routed(), 8, world, units=(toy.Block, Skipping), data=routed_batch)
    toy.assert_same(ranks.run(case, world), expected)
