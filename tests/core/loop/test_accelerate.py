"""accelerate's loops, in each way that they are written, against the stock loop on the same engine."""

import contextlib
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import keepstep
from keepstep.loop import Guarded
from support import prepared, ranks, releases, toy

pytestmark = pytest.mark.current

BATCHES = 5  # in an epoch, whose last step is then a short one
CLIP = 0.5


class Script:
    """What a no_trainer script sets up. Each method that takes `guarded` is one way to write its loop."""

    def __init__(self, accelerator, fault=None):
        self.accelerator = accelerator
        self.fault = fault or toy.Fault()
        net = toy.Net(self.fault)
        optimizer = toy.sgd(net.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = DataLoader(prepared.rows(BATCHES), batch_size=toy.BATCH)
        self.model, self.optimizer, self.loader, self.scheduler = accelerator.prepare(
            net, optimizer, loader, scheduler
        )
        self.losses = []
        self.skipped = []

    def loss(self, x):
        dtype = getattr(self.model, "get_data_types", lambda: [x.dtype])()[0]
        return toy.error(self.model(x.to(dtype)).float(), x)

    def run(self, way, **options):
        guard = contextlib.nullcontext()
        if way != "stock":
            guard = Guarded(self.model, self.optimizer, **{"accelerator": self.accelerator} | options)
        with guard as guarded:
            for epoch in range(2):
                for index, batch in enumerate(self.loader):
                    self.index = index
                    self.fault.now = epoch * BATCHES + self.index
                    loss = getattr(self, way)(guarded, batch)
                    self.losses.append(self.accelerator.gather_for_metrics(loss.repeat(len(batch))).cpu())
                    self.skipped.append(int(self.accelerator.optimizer_step_was_skipped))
        return {
            "weights": prepared.weights(self.model),
            "losses": self.losses,
            "rates": self.scheduler.get_last_lr(),
            "skipped": self.skipped,
        }

    def own_step(self):
        if self.accelerator.sync_gradients:
            self.accelerator.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()

    def stock(self, _, batch):
        with self.accelerator.accumulate(self.model):
            loss = self.loss(batch)
            self.accelerator.backward(loss)
            self.own_step()
        return loss.detach()

    def one_line(self, guarded, batch):
        with self.accelerator.accumulate(self.model):
            loss = guarded.backward(self.loss, batch)
            self.own_step()
        return loss

    def told_twice(self, guarded, batch):
        with self.accelerator.accumulate(self.model):
            loss = guarded.backward(self.loss, batch, accumulate=not self.accelerator.sync_gradients)
            guarded.step(max_grad_norm=CLIP)
            self.scheduler.step()
        return loss

    def no_block(self, guarded, batch):
        loss = guarded.backward(self.loss, batch)
        self.own_step()
        return loss

    def taken_over(self, guarded, batch):
        loss = guarded.backward(self.loss, batch)
        guarded.step(max_grad_norm=CLIP)
        self.scheduler.step()
        return loss

    @property
    def is_last_of_step(self):
        return self.index % 2 == 1 or self.index == BATCHES - 1

    def by_argument(self, guarded, batch):
        loss = guarded.backward(self.loss, batch, accumulate=not self.is_last_of_step)
        self.own_step()
        return loss

    def by_no_sync(self, guarded, batch):
        if not self.is_last_of_step:
            with self.accelerator.no_sync(self.model):
                return guarded.backward(self.loss, batch)
        loss = guarded.backward(self.loss, batch)
        self.own_step()
        return loss

    def by_flag(self, guarded, batch):
        self.accelerator.sync_gradients = self.is_last_of_step
        return self.no_block(guarded, batch)


def compare(engine, ways, precision="no", tolerance=0):
    """Each way runs healthy, and with one rank out of memory in a step's first batch and in its last."""
    releases.skip_if_control_is_wrong(engine)

    def run(way, fault):
        accelerator = prepared.accelerator_for(engine, 2, precision, CLIP)
        result = Script(accelerator, fault).run(way)
        assert fault is None or fault.fired == (ranks.rank() in fault.ranks)
        return result

    def case():
        failing = (ranks.world_size() - 1,)
        expected = run("stock", None)
        for way in ways:
            torch.testing.assert_close(run(way, None), expected, atol=tolerance, rtol=0)
        # A replay under FSDP reduces each batch by itself, which rounds differently.
        rounding = max(tolerance, {"no": 1e-6}.get(precision, 0.02) * (engine in ("fsdp1", "fsdp2")))
        for fault in (toy.Fault("backward", 6, ranks=failing), toy.Fault("forward", 2, ranks=failing)):
            torch.testing.assert_close(
                run(ways[fault.step % len(ways)], fault), expected, atol=rounding, rtol=0
            )
        return expected["skipped"]

    return ranks.run(case, prepared.world_of(engine))[0]


@pytest.mark.parametrize("engine", prepared.ENGINES)
@pytest.mark.in_ci(engine=[None, "ddp", "fsdp1", "zero3"])
@pytest.mark.oldest(engine=["zero3"])
def test_a_loop_ends_as_the_stock_one_with_or_without_a_failure(engine):
    compare(engine, ["one_line", "told_twice", "taken_over", "no_block"])


@pytest.mark.parametrize("engine", prepared.ENGINES)
@pytest.mark.in_ci(engine=["ddp", "zero2"])
def test_a_loop_may_say_itself_where_its_steps_end(engine):
    compare(engine, ["by_argument", "by_flag", "by_no_sync"], tolerance=1e-6)


@pytest.mark.parametrize("engine", prepared.ENGINES)
@pytest.mark.in_ci(engine=["fsdp2"])
def test_bfloat16(engine):
    compare(engine, ["one_line", "taken_over"], "bf16")


@pytest.mark.parametrize("engine", [None, "ddp"])
def test_float16_with_steps_that_the_scaler_skips(engine):
    skipped = compare(engine, ["one_line", "taken_over"], "fp16")
    assert any(skipped) and not all(skipped)


@pytest.mark.parametrize("has_block", [True, False])
def test_two_optimizers_with_a_backward_each(has_block):
    def run(is_guarded):
        accelerator = prepared.accelerator_for(None, 2)
        fault = toy.Fault("backward", 3, ranks=(0,) * is_guarded)
        net = toy.Net(fault)
        model, *optimizers = accelerator.prepare(
            net, toy.sgd(net.blocks.parameters()), toy.sgd(net.head.parameters())
        )
        with Guarded(model, optimizers, accelerator=accelerator) as guarded:
            for fault.now in range(4):
                x = toy.batch(fault.now)
                with (
                    accelerator.accumulate(model) if has_block or not is_guarded else contextlib.nullcontext()
                ):
                    for optimizer in optimizers:
                        if is_guarded:
                            guarded.backward(lambda x: toy.error(model(x), x), x, optimizer=optimizer)
                        else:
                            accelerator.backward(toy.error(model(x), x))
                        optimizer.step()
                        optimizer.zero_grad()
        return prepared.weights(model)

    if has_block:
        prepared.assert_equal(*ranks.run(lambda: (run(True), run(False)), 1)[0])
    else:
        # keepstep would count each backward as a batch, and only the second optimizer would ever step.
        (error,) = ranks.errors(lambda: run(True), 1)
        assert error.startswith("ConfigurationError") and "an optimizer has not stepped" in error, error


def test_a_replayed_batch_is_divided_as_it_first_was():
    class Changing(Script):
        def by_flag(self, guarded, batch):
            self.accelerator.gradient_accumulation_steps = 1 + self.index
            return super().by_flag(guarded, batch)

    def case():
        faults = [None, toy.Fault("backward", 3, ranks=(0,))]
        return [Changing(prepared.accelerator_for(None), fault).run("by_flag") for fault in faults]

    prepared.assert_equal(*ranks.run(case, 1)[0])


@pytest.mark.parametrize(("engine", "precision"), [("ddp", "fp16"), ("zero2", "no")])
def test_the_loops_own_step_is_left_out_if_no_rank_has_a_loss(engine, precision):
    def case():
        script = Script(prepared.accelerator_for(engine, precision=precision))
        with Guarded(script.model, script.optimizer, accelerator=script.accelerator) as guarded:
            seen = []
            for index in range(9):
                guarded.backward(script.loss if index != 7 else lambda x: None, toy.batch(index))
                script.own_step()
                seen.append(prepared.weights(script.model)["head.weight"])
        return seen[6].equal(seen[7]), seen[7].equal(seen[8])

    assert ranks.run(case) == [(True, False)] * 2


def test_deepspeed_makes_the_optimizer_for_a_dummy():
    def run(is_guarded):
        from accelerate.utils import DummyOptim

        adam = {"optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}}}
        accelerator = prepared.accelerator_for("zero2", 2, zero=adam)
        fault = toy.Fault("backward", 1 if is_guarded else -1)
        net = toy.Net(fault)
        model, optimizer = accelerator.prepare(net, DummyOptim(net.parameters()))
        with Guarded(model, optimizer, accelerator=accelerator) as guarded:
            for fault.now in range(4):
                if is_guarded:
                    guarded.backward(lambda x: toy.error(model(x), x), toy.batch(fault.now))
                    continue
                with accelerator.accumulate(model):
                    accelerator.backward(toy.error(model(toy.batch(fault.now)), toy.batch(fault.now)))
        return prepared.weights(model)

    for stock, guarded in ranks.run(lambda: (run(False), run(True))):
        prepared.assert_equal(guarded, stock)


@pytest.mark.parametrize("engine", ["zero1", "zero2", "zero3"])
@pytest.mark.in_ci(engine=["zero1"])
def test_deepspeed_trains_without_the_argument(engine):
    releases.skip_if_control_is_wrong(engine)

    def run(way, **options):
        return Script(prepared.accelerator_for(engine, 2, clip=CLIP)).run(way, **options)

    def case():
        expected = run("stock")
        for way in ("one_line", "told_twice"):
            prepared.assert_equal(run(way, accelerator=None), expected)

    ranks.run(case)


def refused(engine, use, match, **settings):
    def case():
        script = Script(prepared.accelerator_for(engine, **settings))
        with pytest.raises(keepstep.ConfigurationError, match=match):
            use(script)

    ranks.run(case, prepared.world_of(engine))


def looping(body, **options):
    def use(script):
        script.body = lambda guarded, batch: body(script, guarded, batch)
        script.run("body", **options)

    return use


def only_backward(script, guarded, batch):
    return guarded.backward(script.loss, batch)


def stepping_out_of_phase(script, guarded, batch):
    loss = guarded.backward(script.loss, batch)
    if script.index % 2 == 0:
        script.own_step()
    return loss


def no_sync_from_the_second_batch(script, guarded, batch):
    with script.accelerator.no_sync(script.model) if script.index else contextlib.nullcontext():
        return guarded.backward(script.loss, batch)


def contradicting(script, guarded, batch):
    with script.accelerator.accumulate(script.model):
        return guarded.backward(script.loss, batch, accumulate=False)


def backward_inside(script, guarded, batch):
    return guarded.backward(lambda x: script.accelerator.backward(script.loss(x)), batch)


def with_bare_optimizer(script):
    Guarded(script.model, script.optimizer.optimizer, accelerator=script.accelerator).__enter__()


def with_bare_model(script):
    Guarded(script.model.module, script.optimizer, accelerator=script.accelerator).__enter__()


REFUSALS = {
    "out of phase": (None, looping(stepping_out_of_phase), "has not stepped.*accumulate=not is_last", {}),
    "two counts": (None, looping(no_sync_from_the_second_batch), "now the loop does so itself", {}),
    "contradiction": (None, looping(contradicting), "accumulate=False contradicts", {}),
    "bare optimizer": (None, with_bare_optimizer, "takes the optimizer that accelerate has prepared", {}),
    "bare model": ("ddp", with_bare_model, "takes the model that accelerate has prepared", {}),
    "no accelerator": (
        None,
        looping(only_backward, accelerator="cpu"),
        "takes an Accelerator, not a str",
        {},
    ),
    "scaler": (None, looping(only_backward, accelerator=None), "accelerator=accel", {"precision": "fp16"}),
    "never stepped": (
        "zero2",
        looping(only_backward, accelerator=None),
        "not stepped.*accelerator=accel",
        {},
    ),
    "clip": ("zero2", looping(Script.taken_over), '"gradient_clipping": 0.5', {}),
    "backward inside": ("zero2", looping(backward_inside), "compute_loss must not call it", {}),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_would_train_wrongly_is_refused_with_the_line_to_write(name):
    engine, use, match, settings = REFUSALS[name]
    refused(engine, use, match, accumulate=2, **settings)


def test_without_the_argument_it_tells_that_the_loss_is_not_divided():
    def case():
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            Script(prepared.accelerator_for(None, 2)).run("told_twice", accelerator=None)
        return [str(each.message) for each in seen if "keepstep" in str(each.message)]

    ((message,),) = ranks.run(case, 1)
    assert "would divide the loss by 2" in message and "accelerator=accelerator" in message


def test_nothing_is_left_on_accelerates_objects():
    def case():
        script = Script(prepared.accelerator_for(None, 2))
        owners = [script.accelerator, script.accelerator.gradient_state, script.optimizer]
        before = [set(vars(each)) for each in owners]
        guard = Guarded(script.model, script.optimizer, accelerator=script.accelerator)
        with pytest.raises(KeyError, match="the loop's own"), guard as guarded:
            guarded.backward(script.loss, toy.batch(0), accumulate=False)
            raise KeyError("the loop's own")
        assert [set(vars(each)) for each in owners] == before

    ranks.run(case, 1)
