"""A learning rate that the module changes itself does so once for a batch, whatever is run again."""

import itertools

import pytest
import torch

from keepstep_lightning import KeepStep
from support import lightning_runs, ranks, releases, toy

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
@releases.needs("deepspeed", "0.20", "a check of float32 gradients")
def test_the_search_after_an_update_that_deepspeed_drops_puts_it_back():
    def case():
        with pytest.warns(UserWarning, match=r"(?s)DeepSpeed has dropped the update.*blocks\.0\.up"):
            return lightning_runs.fit(InTheStep(), "zero2", [KeepStep()])

    toy.assert_same(ranks.run(case), reference(left_out=2), prefix="net.")


RATES = {
    "a warm-up": lambda batches, rows: 0.01 * batches,
    "by the rows": lambda batches, rows: 0.001 * rows,
    "a near milestone": lambda batches, rows: 0.05 if batches < 3 else 0.01,
    "a far milestone": lambda batches, rows: 0.05 if batches < 500 else 0.01,
    "every third batch": lambda batches, rows: 0.05 if batches % 3 else 0.01,
}


class Counting(lightning_runs.Module):
    """It sets the rate from counts of its own, before the forward pass or after it."""

    def __init__(self, fault, rate, is_early):
        super().__init__(fault)
        self.rate = rate
        self.is_early = is_early
        self.batches = 0
        self.rows = 0

    def count(self, x):
        self.batches += 1
        self.rows += len(x)
        self.optimizers().param_groups[0]["lr"] = self.rate(self.batches, self.rows)

    def training_step(self, x):
        if self.is_early:
            self.count(x)
        loss = super().training_step(x)
        if not self.is_early:
            self.count(x)
        return loss


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize(("place", "is_early"), [("forward", False), ("forward", True), ("backward", False)])
def test_a_rate_that_follows_the_modules_own_count(rate, place, is_early):
    def case():
        fault = toy.Fault(place, 1)
        weights = lightning_runs.fit(Counting(fault, RATES[rate], is_early), "ddp", [KeepStep()])
        assert fault.fired == (ranks.rank() == 1)
        return weights

    def optimizer(parameters):
        made = toy.sgd(parameters)
        counts = itertools.count(1)

        def set_rate(*_):
            batches = next(counts)
            made.param_groups[0]["lr"] = RATES[rate](batches, batches * toy.BATCH)

        made.register_step_pre_hook(set_rate)
        return made

    toy.assert_same(ranks.run(case), toy.reference(4, optimizer=optimizer), prefix="net.")
