"""What differs between the releases of Lightning, DeepSpeed and transformers. CI runs it on both stacks."""

import sys

import pytest
import torch
from torch import nn

import keepstep
from keepstep.loop import Guarded
from keepstep_lightning import KeepStep
from support import engines, faults, lightning_runs, ranks, toy
from support.drivers import Job, plain_loop

pytestmark = [pytest.mark.current, pytest.mark.oldest]


def test_a_lightning_that_never_skips_a_validation_trains(monkeypatch):
    from lightning.pytorch.loops import _EvaluationLoop

    monkeypatch.delattr(_EvaluationLoop, "increment_progress_to_evaluation_end", raising=False)
    weights = lightning_runs.fit(lightning_runs.Module(), callbacks=[KeepStep()])
    toy.assert_same([weights], toy.reference(4, world=1), "net.")


@pytest.mark.parametrize("engine", ["zero2", "zero3", "fsdp1", "fsdp2"])
def test_lightning_resumes_from_shards(engine):
    def fit(steps, resume=None):
        lightning_runs.let_fsdp1_save_on_cpu()
        module = lightning_runs.Module()
        trainer = lightning_runs.trainer(engine, [KeepStep()], max_steps=steps, max_epochs=-1)
        trainer.fit(module, toy.loader(4), ckpt_path=resume)
        if resume is None:
            trainer.save_checkpoint("half")
        return module.weights

    ranks.run(lambda: fit(2))
    toy.assert_same(ranks.run(lambda: fit(4, "half")), toy.reference(4), "net.")


@pytest.mark.parametrize("engine", ["zero1", "zero2", "zero3"])
def test_zero_steps_on_the_sum_of_a_window(engine):
    results = ranks.run(lambda: plain_loop.fit(Job(engine, toy.Net(), accumulate=2)).weights)
    toy.assert_same(results, toy.reference(4, accumulate=2))


class Late(toy.Net):
    """Its first block has a gradient only in the second batch of each window."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls % 2 == 0:
            return super().forward(x)
        return self.blocks[1](x)


def reference(kind, accumulate):
    """Unlike `toy.reference`, it runs each rank's window in a row, for nets that count their calls."""
    net = kind()
    optimizer = toy.sgd(net.parameters())
    for first in range(0, 4, accumulate):
        optimizer.zero_grad()
        for rank in range(2):
            for step in range(first, first + accumulate):
                x = toy.batch(step, rank)
                (toy.error(net(x), x) / (2 * accumulate)).backward()
        optimizer.step()
    return dict(net.named_parameters())


@pytest.mark.parametrize("engine", ["zero2", "zero3"])
def test_no_gradient_of_the_last_step_is_added_to_a_late_one(engine):
    results = ranks.run(lambda: plain_loop.fit(Job(engine, Late(), accumulate=2)).weights)
    toy.assert_same(results, reference(Late, 2))


class Early(Late):
    """Its first block has a gradient only in the first batch of each window."""

    calls = 1


@pytest.mark.parametrize("engine", ["zero2", "zero3"])
@pytest.mark.parametrize(("kind", "accumulate"), [(toy.Net, 1), (toy.Net, 4), (Late, 2), (Early, 2)])
def test_an_offloaded_optimizer_steps_on_the_whole_sum(engine, kind, accumulate):
    def case():
        offload = {"offload_optimizer": {"device": "cpu"}}
        model, _ = engines.wrap(engine, kind(), accumulate=accumulate, **offload)

        def loss(x):
            # With no accumulation in DeepSpeed's config, there is a split instead.
            if accumulate == 1 and len(x) > 1 and torch.is_grad_enabled():
                raise torch.OutOfMemoryError("CUDA out of memory. (injected)")
            return toy.error(model(x), x)

        with Guarded(model, model, auto_microbatch={"weight": "samples"}) as guarded:
            for step in range(4):
                guarded.backward(loss, toy.batch(step), accumulate=(step + 1) % accumulate > 0)
                guarded.step()
        return engines.full_weights(model)

    toy.assert_same(ranks.run(case), reference(kind, accumulate))


def test_frozen_layers_are_recomputed_under_zero3():
    def adapted():
        net = toy.Net()
        for block in net.blocks:
            block.up = nn.Sequential(nn.LayerNorm(toy.WIDTH).requires_grad_(False), block.up)
        return net

    def fit(limit):
        memory = faults.Memory(limit)
        batches = [toy.batch(step, size=256) for step in range(2)]
        with memory:
            finished = plain_loop.fit(Job("zero3", adapted(), batches))
        return finished, memory.peak

    def case():
        expected, need = fit(torch.inf)
        # No loss is declared, so the batch cannot be split.
        found, peak = fit(0.8 * need)
        assert peak < need
        torch.testing.assert_close(found.weights, expected.weights)

    ranks.run(case)


@pytest.mark.parametrize("stage", [2, 3])
def test_guards_switch_off_under_a_deepspeed_that_lacks_a_name(stage):
    def case():
        model, optimizer = engines.wrap(f"zero{stage}", toy.Net())
        # DeepSpeed 0.16 has no buckets of this name.
        kind = type(model.optimizer)
        buckets = vars(model.optimizer).pop("ipg_buckets")

        def only_for_deepspeed(zero, name):
            if name != "ipg_buckets" or not sys._getframe(1).f_globals["__name__"].startswith("deepspeed"):
                raise AttributeError(name)
            return buckets

        kind.__getattr__ = only_for_deepspeed
        with pytest.warns(UserWarning) as seen, Guarded(model, optimizer) as guarded:
            for step in range(4):
                guarded.backward(lambda x: toy.error(model(x), x), toy.batch(step))
                guarded.step()
        return engines.full_weights(model), [str(each.message) for each in seen]

    for weights, warnings in ranks.run(case):
        toy.assert_same([weights], toy.reference(4))
        for guard in ("AutoMicrobatch", "Lockstep"):
            assert any(f"{guard} is off" in each and "ipg_buckets" in each for each in warnings), warnings


def test_under_a_transformers_that_lacks_a_name_only_a_named_guard_stops_the_job():
    import keepstep_transformers
    from keepstep_transformers import _callbacks, _upstream
    from support import transformers_runs as runs

    def weights(*callbacks):
        trainer = runs.trainer(None, callbacks)
        trainer.train()
        return runs.weights(trainer)

    def case():
        _upstream._require_trainer = lambda trainer: _upstream.require(trainer, "_gone")
        _callbacks._why_unsupported.cache_clear()
        with pytest.warns(UserWarning, match=r"All guards are off.* is not supported.*no _gone") as seen:
            runs.assert_alike(weights(keepstep_transformers.KeepStep()), weights())
        assert sum("keepstep" in str(each.message) for each in seen) == 1
        with pytest.raises(keepstep.UnsupportedError, match=r"Lockstep cannot run: transformers .*no _gone"):
            weights(keepstep_transformers.Lockstep())

    ranks.run(case, 1)
