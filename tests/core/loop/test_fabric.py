"""Fabric's loops, written as litgpt's are, against the stock loop on the same engine."""

import contextlib

import pytest
import torch

import keepstep
from keepstep.loop import Guarded
from support import prepared, ranks, releases, toy

pytestmark = pytest.mark.current

BATCHES = 9  # The last step is a short one.
CLIP = 0.5


class Script:
    """Each method that takes `guarded` is one way to write the loop."""

    def __init__(self, fabric, fault=None):
        self.fabric = fabric
        self.fault = fault or toy.Fault()
        net = toy.Net(self.fault)
        self.is_deepspeed = "DeepSpeed" in type(fabric.strategy).__name__
        if self.is_deepspeed:
            self.model, self.optimizer = fabric.setup(net, toy.sgd(net.parameters()))
        else:
            self.model = fabric.setup_module(net)
            self.optimizer = fabric.setup_optimizers(toy.sgd(self.model.parameters()))

    def loss(self, x):
        return toy.error(self.model(x), x)

    def run(self, way, **options):
        guard = contextlib.nullcontext()
        if way != "stock":
            guard = Guarded(self.model, self.optimizer, **{"fabric": self.fabric} | options)
        losses = []
        with guard as guarded:
            for self.fault.now in range(BATCHES):
                accumulates = self.fault.now % 2 == 0 and self.fault.now < BATCHES - 1
                batch = self.fabric.to_device(toy.batch(self.fault.now))
                losses.append(getattr(self, way)(guarded, batch, accumulates).cpu())
        return {"weights": prepared.weights(self.model), "losses": losses}

    def own_step(self):
        if not self.is_deepspeed:
            self.fabric.clip_gradients(self.model, self.optimizer, max_norm=CLIP, error_if_nonfinite=False)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def stock(self, _, batch, accumulates):
        with self.fabric.no_backward_sync(self.model, enabled=accumulates):
            loss = self.loss(batch)
            self.fabric.backward(loss / 2)
        if not accumulates:
            self.own_step()
        return loss.detach()

    def one_line(self, guarded, batch, accumulates):
        with self.fabric.no_backward_sync(self.model, enabled=accumulates):
            loss = guarded.backward(self.loss, batch, divide_by=2)
        if not accumulates:
            self.own_step()
        return loss

    def by_argument(self, guarded, batch, accumulates):
        loss = guarded.backward(self.loss, batch, accumulate=accumulates, divide_by=2)
        if not accumulates:
            guarded.step(max_grad_norm=CLIP)
        return loss


@pytest.mark.parametrize(
    "setting",
    [
        *(f"{engine} 32-true" for engine in prepared.ENGINES),
        *(f"{engine} bf16-mixed" for engine in prepared.ENGINES),
        "None 16-mixed",
        "ddp 16-mixed",
    ],
)
@pytest.mark.in_ci(
    setting=["None bf16-mixed", "ddp 16-mixed", "fsdp1 32-true", "fsdp2 bf16-mixed", "zero2 32-true"]
)
@pytest.mark.oldest(setting=["ddp 16-mixed"])
def test_a_loop_ends_as_the_stock_one_with_or_without_a_failure(setting):
    engine, precision = setting.split()
    engine = {"None": None}.get(engine, engine)
    releases.skip_if_control_is_wrong(engine)

    def case():
        fabric = prepared.fabric_for(engine, precision, zero={"gradient_clipping": CLIP})
        scaler = getattr(fabric.strategy.precision, "scaler", None)
        first_scale = scaler and scaler.state_dict()

        def run(way, fault=None, **options):
            if scaler:
                scaler.load_state_dict(first_scale)
            fabric._models_setup = 0  # Under DeepSpeed the stock backward wants the only model.
            return Script(fabric, fault).run(way, **options)

        expected = run("stock")
        # The stock loop has ZeRO reduce each batch by itself, as FSDP does in a replay or with no `no_sync`.
        rounding = {"32-true": 1e-6}.get(precision, 0.02) * (engine not in (None, "ddp"))
        torch.testing.assert_close(run("one_line"), expected, atol=rounding * ("zero" in setting), rtol=0)
        fault = toy.Fault("backward", 7, ranks=(ranks.world_size() - 1,))
        for found in (run("by_argument", fabric=None), run("one_line", fault)):
            torch.testing.assert_close(found, expected, atol=rounding, rtol=0)
        return fault.fired

    assert ranks.run(case, prepared.world_of(engine))[-1]


def test_deepspeed_counts_the_batches_if_the_loop_does_not():
    def case():
        fabric = prepared.fabric_for("zero2", zero={"gradient_accumulation_steps": 2})
        script = Script(fabric, toy.Fault("backward", 3))
        with Guarded(script.model, script.optimizer, fabric=fabric) as guarded:
            for script.fault.now in range(4):
                guarded.backward(script.loss, toy.batch(script.fault.now))
                guarded.step()
        return prepared.weights(script.model)

    toy.assert_same(ranks.run(case), toy.reference(4, accumulate=2))


def test_what_would_train_wrongly_is_refused():
    def case():
        fabric = prepared.fabric_for(None, "16-mixed")
        script = Script(fabric)
        with pytest.raises(keepstep.ConfigurationError, match="Only Fabric's optimizer unscales"):
            Guarded(script.model, script.optimizer.optimizer).__enter__()
        with pytest.raises(keepstep.ConfigurationError, match="takes the model that Fabric has set up"):
            Guarded(script.model.module, script.optimizer, fabric=fabric).__enter__()
        with (
            pytest.raises(keepstep.ConfigurationError, match="accumulate=False contradicts"),
            Guarded(script.model, script.optimizer, fabric=fabric) as guarded,
            fabric.no_backward_sync(script.model),
        ):
            guarded.backward(script.loss, toy.batch(0), accumulate=False)
        assert {"save", "no_backward_sync"}.isdisjoint(vars(fabric))

    ranks.run(case, 1)
