"""A scheduler that the module steps itself advances once for a batch, whatever is run again."""

import pytest
import torch

from keepstep_lightning import KeepStep
from support import lightning_runs, ranks, toy

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


class Scheduled(lightning_runs.Module):
    """Lightning itself would step its scheduler only at the epoch's end."""

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class InAHook(Scheduled):
    def on_before_zero_grad(self, optimizer):
        self.lr_schedulers().step()


class InTheStep(Scheduled):
    def training_step(self, x):
        self.lr_schedulers().step()
        if (self.fault.now, ranks.rank()) == (2, 1):
            x = x * torch.nan
        return super().training_step(x)


def reference(left_out=None):
    model = toy.Net()
    optimizer = toy.sgd(model.parameters())
    for step in range(4):
        for rank in range(2):
            x = toy.batch(step, rank)
            (toy.error(model(x), x) / 2).backward()
        optimizer.param_groups[0]["lr"] *= 0.5
        if step != left_out:
            optimizer.step()
        optimizer.zero_grad()
    return dict(model.named_parameters())


@pytest.mark.parametrize("place", ["forward", "backward"])
def test_in_the_hook_that_runs_once_for_a_batch(place):
    def case():
        fault = toy.Fault(place, 1)
        weights = lightning_runs.fit(InAHook(fault), "ddp", [KeepStep()])
        assert fault.fired == (ranks.rank() == 1)
        return weights

    toy.assert_same(ranks.run(case), reference(), prefix="net.")


@pytest.mark.current
def test_the_search_after_an_update_that_deepspeed_drops_puts_it_back():
    def case():
        with pytest.warns(UserWarning, match=r"(?s)DeepSpeed has dropped the update.*blocks\.0\.up"):
            return lightning_runs.fit(InTheStep(), "zero2", [KeepStep()])

    toy.assert_same(ranks.run(case), reference(left_out=2), prefix="net.")
