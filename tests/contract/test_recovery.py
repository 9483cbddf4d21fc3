"""A recovery is exact, and what cannot be recovered stops every rank with its cause."""

import itertools
import re
import time

import pytest
import torch
import torchmetrics
from torch.multiprocessing.reductions import StorageWeakRef

from keepstep._distributed.recovery import dummies
from support import devices, faults, ranks, toy
from support.drivers import Job

contract = pytest.mark.contract


def failing(engine, fault, **job):
    return Job(engine, toy.Net(fault), before_batch=fault.set_step, **job)


@contract("ddp", "fsdp1", "fsdp2", "zero3", every=True)
def test_one_ranks_failure_in_the_first_step_or_a_later_one(driver, engine):
    def case():
        found = [toy.Fault("forward", 0), toy.Fault("backward", 2, 0, ranks=(0,))]
        weights = [driver.fit(failing(engine, fault)).weights for fault in found]
        assert [fault.fired for fault in found] == [ranks.rank() in fault.ranks for fault in found]
        return weights

    for weights in ranks.run(case):
        toy.assert_same(weights, toy.reference(4))


@contract("fsdp2")
def test_control_without_keepstep_the_peer_never_hears_of_it(driver, engine):
    job = {"options": None}
    peer, failed = ranks.outcomes(
        lambda: driver.fit(failing(engine, toy.Fault("forward", 1), **job)), grace=1
    )
    assert peer.status == "hang" and failed.error.startswith("OutOfMemoryError: CUDA"), (peer, failed)


@contract("ddp", "fsdp1", "zero2", every=True)
def test_a_failed_attempt_is_freed_before_the_retry(driver, engine):
    def weights_after(phase):
        budget = faults.ActivationBudget(net := toy.Net(), phase)
        weights = driver.fit(Job(engine, net)).weights
        budget.assert_clean_retries()
        return weights

    for weights in ranks.run(lambda: [weights_after(phase) for phase in ("forward", "backward")]):
        toy.assert_same(weights, toy.reference(4))


@contract("ddp", every=True)
def test_a_failed_attempt_is_freed_before_its_first_dummy_is_allocated(driver, engine):
    def case():
        outputs = []
        were_freed = []
        issue = dummies.issue_dummy
        dummies.issue_dummy = lambda *given: were_freed.append(outputs[0].expired()) or issue(*given)

        def loss(output, x):
            if ranks.rank() == 1 and not outputs:
                outputs.append(StorageWeakRef(output.untyped_storage()))
                time.sleep(0.5)  # the peer goes on to backward's collectives
                raise torch.OutOfMemoryError("CUDA out of memory. (injected)")
            return toy.error(output, x)

        return driver.fit(Job(engine, toy.Net(), loss=loss, options={"lockstep": False})).weights, were_freed

    weights, were_freed = zip(*ranks.run(case), strict=True)
    toy.assert_same(weights, toy.reference(4))
    assert were_freed[1] and all(were_freed[1])


@contract("ddp", "fsdp2", every=True, needs="windows")
def test_a_failure_late_in_a_window_replays_its_earlier_batches(driver, engine):
    results = ranks.run(lambda: driver.fit(failing(engine, toy.Fault("backward", 3), accumulate=2)).weights)
    toy.assert_same(results, toy.reference(4, accumulate=2))


@contract("ddp", needs="windows")
def test_a_redo_that_would_lose_a_gradient_is_refused(driver, engine):
    def case():
        job = failing(engine, toy.Fault("backward", 1), accumulate=2)
        job.after_batch = lambda index: job.net.head.bias.grad.add_(1)
        driver.fit(job)

    for error in ranks.errors(case):
        assert error.startswith("OutOfMemoryError") and "it would lose gradients" in error, error


@contract("ddp", "zero2", every=True)
def test_a_weight_of_the_loss_with_an_optimizer_of_its_own_gets_each_gradient_once(driver, engine):
    def case(fault, options):
        scale = torch.ones((), device=devices.own(), requires_grad=True)
        optimizer = toy.sgd([scale])
        job = failing(engine, fault, options=options, loss=lambda output, x: toy.error(output * scale, x))
        job.after_batch = lambda _: (optimizer.step(), optimizer.zero_grad())
        return driver.fit(job).weights, scale.detach().cpu()

    for bare, guarded in ranks.run(lambda: [case(toy.Fault(), None), case(toy.Fault("backward", 2), {})]):
        assert bare[1] != 1
        torch.testing.assert_close(guarded, bare)


@contract("fsdp2", every=True)
def test_a_failed_evaluation_counts_each_sample_once(driver, engine):
    def case():
        job = failing(engine, fault := toy.Fault("eval", 3, block=2), validation=[toy.batch(7), toy.batch(8)])
        job.net.total = total = torchmetrics.SumMetric().to(devices.own())
        job.net.blocks[0].register_forward_pre_hook(lambda b, x: None if b.training else total.update(x[0]))
        driver.fit(job)
        assert fault.fired == (ranks.rank() == 1)
        torch.testing.assert_close(total.sum_value.cpu(), torch.stack(job.validation).sum())

    ranks.run(case)


def too_large(output, x):
    if ranks.rank() == 1:
        raise torch.OutOfMemoryError("CUDA out of memory. (injected)")
    return toy.error(output, x)


def in_the_optimizer(engine):
    def optimizer(parameters):
        built = toy.sgd(parameters)
        built.register_step_post_hook(lambda *_: fault.visit("optimizer"))
        return built

    return failing(engine, fault := toy.Fault("optimizer", 1), optimizer=optimizer)


@contract("fsdp2", every=True)
@pytest.mark.parametrize(
    ("job", "message"),
    [
        (
            lambda engine: Job(engine, toy.Net(), loss=too_large),
            "(?s)OutOfMemoryError: rank 1 .* step [01] on rank 1.* not enough",
        ),
        (in_the_optimizer, "OutOfMemoryError: rank 1 .* in optimizer.step"),
        (
            lambda engine: failing(engine, toy.Fault("backward", 1, error=ValueError, message="oh")),
            "ValueError: rank 1 raised ValueError: oh",
        ),
    ],
    ids=["no remedy", "optimizer", "another error"],
)
def test_what_cannot_be_survived_stops_every_rank(driver, engine, job, message):
    for error in ranks.errors(lambda: driver.fit(job(engine))):
        assert re.match(message, error), error


@contract("ddp", needs="metrics")
def test_the_logger_hears_of_a_retry_and_of_nothing_in_a_healthy_run(driver, engine):
    def case():
        return [
            driver.fit(failing(engine, fault)).metrics for fault in (toy.Fault(), toy.Fault("forward", 2))
        ]

    healthy, retried = ranks.run(case)[0]
    assert not healthy
    assert retried["keepstep/retries"] == 1


@contract("ddp", needs="checkpoints")
def test_a_resume_goes_on_at_the_size_that_was_found(driver, engine):
    def second_epoch(options):
        net = toy.Net(seed=1)
        sizes = set()
        net.register_forward_pre_hook(
            lambda _, inputs: sizes.update([len(inputs[0])] * torch.is_grad_enabled())
        )
        return driver.fit(Job(engine, net, options=options, resume="saved")).weights, sizes

    declared = {"auto_microbatch": {"weight": "samples"}}
    fault = toy.Fault("backward", 1, times=toy.UNTIL_SPLIT)
    ranks.run(lambda: driver.fit(failing(engine, fault, options=declared, save="saved")))
    expected = toy.reference(8, data=lambda step, rank: toy.batch(step % 4, rank))
    for (guarded, sizes), (bare, bare_sizes) in ranks.run(
        lambda: [second_epoch(declared), second_epoch(None)]
    ):
        toy.assert_same([guarded, bare], expected)
        assert (sizes, bare_sizes) == ({4}, {8})


class Scheduled:
    """Makes an optimizer, and has the loss advance a scheduler of it."""

    def optimizer(self, parameters):
        optimizer = toy.sgd(parameters)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 1 / (1 + count))
        return optimizer

    def loss(self, output, x):
        self.scheduler.step()
        return toy.error(output, x)


@contract("ddp", "fsdp2", "zero2", every=True)
@pytest.mark.filterwarnings("ignore:Detected call of", "ignore:Seems like")
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_a_scheduler_that_the_step_advances_goes_on_once_for_each_batch(driver, engine, place):
    def case():
        job = Scheduled()
        fault = toy.Fault(place, 1)
        weights = driver.fit(failing(engine, fault, loss=job.loss, optimizer=job.optimizer)).weights
        assert fault.fired == (ranks.rank() == 1)
        return weights

    unsharded = Scheduled()

    def loss(model, x):
        # The reference calls it for each of the two ranks.
        if next(of_rank) == 0:
            unsharded.scheduler.step()
        return toy.error(model(x), x)

    of_rank = itertools.cycle(range(2))
    toy.assert_same(ranks.run(case), toy.reference(4, loss=loss, optimizer=unsharded.optimizer))


@contract("ddp", "fsdp2", "zero2", every=True)
@pytest.mark.parametrize("setting_ranks", [(0, 1), (0,)], ids=["all", "one"])
def test_a_step_that_sets_another_rate_each_time_is_not_redone(driver, engine, setting_ranks):
    def case():
        job = Scheduled()
        calls = itertools.count(1)

        def loss(output, x):
            if ranks.rank() in setting_ranks:
                job.scheduler.optimizer.param_groups[0]["lr"] = 0.05 / next(calls)
            return toy.error(output, x)

        driver.fit(failing(engine, toy.Fault("backward", 2), loss=loss, optimizer=job.optimizer))

    for error in ranks.errors(case):
        assert re.match(r"OutOfMemoryError: .*Cannot redo .* has left SGD's 'lr' .*another at", error), error
