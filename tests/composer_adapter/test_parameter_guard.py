import pytest
import torch
from torch import nn

from keepstep_composer import KeepStep, ParameterGuard
from support import composer_runs, ranks, toy


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
def test_a_frozen_table_regrows_and_a_trainable_one_may_not(engine):
    def build():
        toy.with_positions((model := composer_runs.Model()).net)
        return model

    def regrowing():
        trainer = composer_runs.trainer(engine, [KeepStep()], build())
        trainer.fit()
        return composer_runs.weights(trainer)

    def replacing():
        model = composer_runs.Model()
        model.net.head.register_forward_pre_hook(
            lambda head, _: setattr(head, "bias", nn.Parameter(torch.ones(8)))
        )
        composer_runs.trainer(engine, [ParameterGuard()], model).fit()

    expected = toy.reference(8, model=build()) | {"net.blocks.1.up.0.table": toy.Positions().table}
    toy.assert_same(ranks.run(regrowing), expected)
    assert all("replaces the trainable parameter net.head.bias" in error for error in ranks.errors(replacing))
