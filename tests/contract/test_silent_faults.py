"""A job that would finish wrong is repaired, stopped or warned, with the cause."""

import warnings

import pytest
import torch
from torch import nn

import keepstep
from keepstep._distributed import late
from support import devices, ranks, releases, toy
from support.drivers import Job

contract = pytest.mark.contract
LARGE = 1000.0
SKIPPING = {"lockstep": {"skip_non_finite": True}}


class Fragile(nn.Linear):
    """Goes wrong on large inputs."""

    def __init__(self, like, phase):
        super().__init__(toy.WIDTH, toy.WIDTH)
        self.phase = phase
        self.load_state_dict(like.state_dict())

    def forward(self, x):
        y = super().forward(x)
        if x.max() < LARGE / 2:
            return y
        return y * torch.nan if self.phase == "forward" else y + (y * 0).sqrt()


def fragile_job(engine, phase, at=2, **options):
    net = toy.Net()
    batches = [toy.batch(step) for step in range(6)]
    net.blocks[1].up = Fragile(net.blocks[1].up, phase)
    batches[at][0, 0] += LARGE * ranks.rank()
    return Job(engine, net, batches, **options)


def warnings_of(function):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        function()
    return [str(each.message) for each in seen if str(each.message).startswith("keepstep")]


def told_of_nan(driver, job):
    """Returns the message, and whether all that this rank holds of the weights is finite."""
    if releases.drops_updates(job.engine):  # DeepSpeed drops the update by itself, and the run goes on
        (message,) = warnings_of(lambda: driver.fit(job))
        assert "DeepSpeed has dropped the update" in message, message
    else:
        with pytest.raises(keepstep.NonFiniteError) as caught:
            driver.fit(job)
        message = str(caught.value)
    shards = [getattr(p, "ds_tensor", getattr(p, "_local_tensor", p)) for p in job.net.parameters()]
    return message, all(shard.isfinite().all() for shard in shards)


@contract("fsdp2", "zero3", "ddp", every=True)
@pytest.mark.parametrize(("phase", "at"), [("forward", 2), ("backward", 5)])
def test_a_nan_is_traced_to_its_rank_batch_and_module(driver, engine, phase, at):
    for message, is_finite in ranks.run(lambda: told_of_nan(driver, fragile_job(engine, phase, at))):
        assert f"rank 1      batch {at}" in message and "rank 0" not in message, message
        assert "blocks.1.up" in message and ("SqrtBackward" in message) == (phase == "backward"), message
        assert is_finite and ("skip_non_finite" in message) != releases.drops_updates(engine)


@contract("zero2", "zero3")
@pytest.mark.filterwarnings("ignore:keepstep")
def test_the_search_after_a_dropped_update_does_not_count_in_the_users_own_state(driver, engine):
    if not releases.drops_updates(engine):
        pytest.skip("This release drops no update.")

    def case(options):
        calls = []

        def warming_up(output, x):
            calls.append(len(calls))
            return toy.error(output, x) * len(calls) / 6

        job = fragile_job(engine, "backward", options=options, loss=warming_up)
        return driver.fit(job).weights, calls

    for bare, guarded in ranks.run(lambda: [case(None), case({})]):
        torch.testing.assert_close(guarded, bare)


@contract("fsdp1", "ddp", every=True, needs="windows")
def test_a_device_that_is_read_late_keeps_its_weights_too(driver, engine, monkeypatch):
    monkeypatch.setattr(late, "runs_ahead", lambda _: True)
    for message, is_finite in ranks.run(
        lambda: told_of_nan(driver, fragile_job(engine, "backward", accumulate=2))
    ):
        assert is_finite and "rank 1      batch 2" in message and "blocks.1.up" in message, message


@contract("zero2", "fsdp1", "ddp", every=True)
def test_skip_non_finite_leaves_out_only_the_batch_whose_gradient_is_not(driver, engine):
    accumulate = 1 if "windows" in driver.LACKS else 2
    steps = [[toy.batch(step, rank) for rank in range(1 if step == 2 else 2)] for step in range(6)]

    def case():
        return driver.fit(fragile_job(engine, "backward", options=SKIPPING, accumulate=accumulate)).weights

    toy.assert_same(ranks.run(case), toy.uneven_reference(steps, accumulate=accumulate, divisor=accumulate))


@contract("ddp")
def test_skip_non_finite_stops_if_it_skips_everything(driver, engine):
    def case():
        driver.fit(Job(engine, toy.Net(), options=SKIPPING, loss=lambda *each: toy.error(*each) * torch.nan))

    for error in ranks.errors(case):
        assert error.startswith("NonFiniteError: skip_non_finite has left no rank a loss in 4 passes"), error


@contract("zero2", "fsdp2", every=True)
def test_learning_rates_that_differ_stop_the_run_before_the_step(driver, engine):
    def case():
        built = []
        steps = []

        def optimizer(parameters):
            built.append(toy.sgd(parameters))
            built[-1].register_step_post_hook(lambda *_: steps.append(None))
            return built[-1]

        def before_batch(index):
            if (index, ranks.rank()) == (2, 1):
                built[-1].param_groups[0]["lr"] = 0.5

        with pytest.raises(keepstep.DriftError) as caught:
            driver.fit(Job(engine, toy.Net(), optimizer=optimizer, before_batch=before_batch))
        return str(caught.value), len(steps)

    for message, steps in ranks.run(case):
        assert "different learning rates" in message and "rank 1      lr = 0.5" in message, message
        assert steps == 2 and "ReduceLROnPlateau" not in message


@contract("ddp")
@pytest.mark.parametrize("at", [0, 5])
def test_a_short_run_is_checked_for_drift_early_and_at_its_end(driver, engine, at):
    def case():
        def push(index):
            seen.append(index)
            job.net.head.bias.data.add_(1e-3 * ranks.rank() * (index == at))

        job = Job(engine, toy.Net(), [toy.batch(step) for step in range(6)], after_batch=push)
        seen = []
        with pytest.raises(keepstep.DriftError, match=r"head\.bias"):
            driver.fit(job)
        return len(seen)

    assert all(batches <= at + 3 for batches in ranks.run(case))


@contract("ddp", every=True)
@pytest.mark.parametrize("order", ["same", "shuffled"])
def test_ranks_that_share_samples_are_warned_once(driver, engine, order):
    def case():
        rows = toy.batch(0, 0, 64)[torch.randperm(64, generator=torch.Generator().manual_seed(ranks.rank()))]
        batches = rows[:32].split(8) if order == "shuffled" else [toy.batch(step, 0) for step in range(12)]
        return warnings_of(lambda: driver.fit(Job(engine, toy.Net(), batches)))

    (warning,), others = ranks.run(case)
    assert "train on the same samples" in warning and not others


@contract("fsdp1")
def test_clipping_by_a_shards_norm_is_repaired(driver, engine):
    def optimizer(parameters):
        built = toy.sgd(parameters)

        def clip(*_):
            nn.utils.clip_grad_norm_(built.param_groups[0]["params"], 0.1)

        def after_closure(closure):
            return lambda **options: (closure(**options), clip())[0]

        def before_step(_, args, kwargs):
            closure = kwargs.get("closure")
            return (args, {"closure": after_closure(closure)}) if closure else clip()

        built.register_step_pre_hook(before_step)
        return built

    def weights(options):
        return ranks.run(
            lambda: driver.fit(Job(engine, toy.Net(), options=options, optimizer=optimizer)).weights
        )

    toy.assert_same(weights({}), expected := toy.reference(4, clip=0.1))
    with pytest.raises(AssertionError, match="not close"):
        toy.assert_same(weights({"health_check": {"clipping": False}}), expected)


@contract("zero3")
def test_empty_weights_are_not_saved(driver, engine):
    def case():
        def export(_):
            assert "head.bias" in job.net.state_dict()
            with deepspeed.zero.GatheredParameters(list(job.net.head.parameters())):
                torch.save(job.net.state_dict()["head.bias"], f"bias{ranks.rank()}")
            if ranks.rank() == 0:
                torch.save({name: each.cpu() for name, each in job.net.state_dict().items()}, "weights")

        import deepspeed

        driver.fit(job := Job(engine, toy.Net(), after_batch=export))

    for error in ranks.errors(case):
        assert error.startswith("CheckpointError") and "ZeRO-3 has partitioned" in error, error
        assert "test_silent_faults.py:" in error
    assert torch.load("bias0", map_location="cpu").shape == (toy.WIDTH,)


@contract("ddp")
def test_a_gather_of_unequal_shapes_is_named_on_every_rank(driver, engine):
    def gather(_):
        own = torch.zeros(3 + ranks.rank(), device=devices.own())
        torch.distributed.all_gather([torch.zeros_like(own)] * 2, own)

    for error in ranks.errors(lambda: driver.fit(Job(engine, toy.Net(), after_batch=gather))):
        assert "all_gather of 6 float32" in error and "all_gather of 8 float32" in error, error
        assert error.startswith("HangError") and "different sizes" in error and "died" not in error


@contract("fsdp2")
def test_uneven_decoding_outside_a_step_is_named(driver, engine):
    def case():
        def decode(_):
            with torch.no_grad():
                for _ in range(1 + ranks.rank()):
                    output = job.net.blocks[0](toy.batch(0).to(devices.own()))
                    output.tolist()  # A decoder reads each token, to know when to stop.

        driver.fit(job := Job(engine, toy.Net(), after_batch=decode))

    for error in ranks.errors(case):
        assert error.startswith("HangError: Ranks disagree") and " decode" in error, error
        assert "Add Lockstep" not in error
        # Under NCCL the host has left the model when it waits, so its stack selects no advice.
        if not devices.IS_SIMULATED:
            assert "Outside a step, a sharded model must take the same path" in error, error
