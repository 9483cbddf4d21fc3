import gc
import weakref

import pytest
import torch
import torchmetrics
import transformers
from composer import Callback, Evaluator
from composer.algorithms import SAM
from composer.loggers import InMemoryLogger
from composer.metrics import LanguageCrossEntropy
from composer.models import HuggingFaceModel
from composer.utils import dist
from torch.distributed.fsdp._flat_param import FlatParamHandle

from keepstep_composer import AutoMicrobatch, KeepStep, SyncHooks
from support import composer_runs, ranks, toy
from support.composer_runs import Model


def trained(engine, fault, children=1, fit=None, callbacks=None, **options):
    trainer = composer_runs.trainer(engine, callbacks or [KeepStep()], Model(fault, children), **options)
    trainer.fit(**(fit or {}))
    assert fault.fired == (ranks.rank() in fault.ranks)
    trainer.close()
    return composer_runs.weights(trainer)


def evaluator(size="auto"):
    loader = composer_runs.loader(2)
    return Evaluator(label="val", dataloader=loader, eval_interval="5ba", device_eval_microbatch_size=size)


@pytest.mark.parametrize(
    ("engine", "children"), [("ddp", 1), ("fsdp1", 1), ("fsdp1", 2), ("fsdp2", 1), ("fsdp2", 2)]
)
@pytest.mark.in_ci(engine=["fsdp1"], children=[2])
def test_first_late_and_after_evaluation(engine, children, pytestconfig):
    def case():
        places = [("forward", 0), ("backward", 5), ("eval", 5)]
        places += [("backward", 0), ("loss", 3), ("forward", 5)] * pytestconfig.getoption("--full")
        return [trained(engine, toy.Fault(*place), children, eval_dataloader=evaluator()) for place in places]

    for results in ranks.run(case):
        toy.assert_same(results, composer_runs.reference(children=children))


@pytest.mark.parametrize("strategy", ["multi_auto_sync", "forced_sync"])
def test_ddp_sync_strategies(strategy):
    def case():
        return [
            trained("ddp", toy.Fault(place, 5), ddp_sync_strategy=strategy)
            for place in ("forward", "backward")
        ]

    for results in ranks.run(case):
        toy.assert_same(results, composer_runs.reference())


def test_the_gather_buffer_with_auto_given_to_fit_and_sync_hooks_beside_it():
    def case():
        fault = toy.Fault("gather", skip=2)
        allocate = FlatParamHandle._alloc_padded_unsharded_flat_param
        FlatParamHandle._alloc_padded_unsharded_flat_param = lambda h: fault.visit("gather") or allocate(h)
        options = {"callbacks": [SyncHooks(), AutoMicrobatch()], "device_train_microbatch_size": 8}
        return trained("fsdp1", fault, fit={"device_train_microbatch_size": "auto"}, **options)

    toy.assert_same(ranks.run(case), composer_runs.reference())


def test_thrashing_does_not_apply_a_batch_twice():
    def case():
        trainer = composer_runs.trainer("ddp", [AutoMicrobatch()])
        trainer.num_consecutive_thrashes = 2
        trainer.fit()
        return composer_runs.weights(trainer)

    toy.assert_same(ranks.run(case), composer_runs.reference())


class Measured(Model):
    def get_metrics(self, is_train):
        return {"error": torchmetrics.MeanSquaredError()}

    def update_metric(self, x, outputs, metric):
        metric.update(outputs, x)


@pytest.mark.parametrize("rows", [17, 21])
def test_losses_metrics_and_sample_counts_are_those_of_composer_alone(rows):
    def story(fault, callbacks):
        data = toy.batch(99, 0, rows)
        loader = torch.utils.data.DataLoader(data, 8, sampler=dist.get_sampler(data))
        trainer = composer_runs.trainer("ddp", callbacks, Measured(fault), steps=2)
        trainer.fit()
        trainer.eval(Evaluator(label="val", dataloader=loader))
        trainer.close()
        state = trainer.state
        return (
            state.total_loss_dict,
            state.train_metric_values,
            state.eval_metric_values,
            int(state.eval_timestamp.sample),
        )

    def case():
        expected = story(toy.Fault(), [])
        for fault in (toy.Fault("backward", 1), toy.Fault("eval", 2)):
            torch.testing.assert_close(story(fault, [AutoMicrobatch()]), expected, atol=1e-6, rtol=0)
            assert fault.fired == (ranks.rank() == 1)

    ranks.run(case)


def test_a_dropped_trainer_is_collected_and_its_callback_can_be_used_again():
    def case():
        callbacks = [KeepStep()]
        trainer = weakref.ref(composer_runs.trainer("ddp", callbacks))
        gc.collect()
        composer_runs.trainer("ddp", callbacks, steps=1).fit()
        return trainer() is None

    assert ranks.run(case, 1) == [True]


def test_a_trainer_is_collected_after_its_loops():
    def case():
        trainer = composer_runs.trainer("ddp", [KeepStep()], steps=2)
        trainer.fit()
        trainer.predict(composer_runs.loader(2))
        dropped = weakref.ref(trainer)
        del trainer
        gc.collect()
        return dropped() is None

    assert ranks.run(case, 1) == [True]


class Contrastive(Model):
    def loss(self, outputs, x):
        return super().loss(outputs, x) + (outputs @ x.T).logsumexp(1).mean()


class Summing(Model):
    def loss(self, outputs, x):
        return super().loss(outputs, x) * len(x)


@pytest.mark.parametrize("kind", [Contrastive, Summing])
def test_a_fixed_microbatch_size_is_the_reference(kind):
    def run(fault, callbacks):
        trainer = composer_runs.trainer("ddp", callbacks, kind(fault), 3, device_train_microbatch_size=4)
        trainer.fit()
        trainer.close()
        return composer_runs.weights(trainer), trainer.state.device_train_microbatch_size

    def case():
        return run(toy.Fault("backward", 1, times=toy.UNTIL_SPLIT), [KeepStep()]), run(toy.Fault(), [])

    # Neither is a mean over its rows, so the weights are Composer's own only if its passes stay whole.
    for (weights, size), (expected, _) in ranks.run(case):
        toy.assert_same([weights], expected)
        assert size == 4


def test_sam_makes_its_two_passes():
    def run(fault, callbacks):
        trainer = composer_runs.trainer("ddp", callbacks, Model(fault), 3, algorithms=[SAM()])
        trainer.fit()
        trainer.close()
        return composer_runs.weights(trainer)

    def case():
        return run(toy.Fault("backward", 1, ranks=(0,)), [KeepStep()]), run(toy.Fault(), [])

    ((weights, expected),) = ranks.run(case, 1)
    toy.assert_same([weights], expected)


def test_under_auto_a_size_that_an_algorithm_has_halved_is_no_reference():
    class Halving(Callback):
        def batch_start(self, state, logger):
            state.device_train_microbatch_size = 4

    def run(callbacks):
        trainer = composer_runs.trainer("ddp", callbacks, Contrastive(), 2)
        trainer.fit()
        trainer.close()
        return composer_runs.weights(trainer)

    ((weights, expected),) = ranks.run(lambda: (run([Halving(), KeepStep()]), run([])), 1)
    toy.assert_same([weights], expected)


class Decaying(Callback):
    def before_forward(self, state, logger):
        state.optimizers[0].param_groups[0]["lr"] *= 0.9


@pytest.mark.parametrize("size", [2, toy.BATCH])
def test_a_rate_that_a_hook_lowers_falls_once_for_each_of_composers_own_microbatches(size):
    def run(fault, callbacks):
        options = {"device_train_microbatch_size": size, "schedulers": []}
        trainer = composer_runs.trainer("ddp", [Decaying(), *callbacks], Model(fault), 3, **options)
        trainer.fit()
        trainer.close()
        return composer_runs.weights(trainer)

    def case():
        fault = toy.Fault("backward", 1) if size == toy.BATCH else toy.Fault()
        return run(fault, [KeepStep()]), run(toy.Fault(), [])

    for weights, expected in ranks.run(case):
        toy.assert_same([weights], expected)


def test_such_a_hook_does_not_stop_a_healthy_run_whose_ranks_have_unequally_many_microbatches():
    def case():
        loader = composer_runs.local_loader(toy.batch(0, size=14 - 2 * ranks.rank()))
        options = {"train_dataloader": loader, "device_train_microbatch_size": 2, "schedulers": []}
        trainer = composer_runs.trainer("ddp", [Decaying(), KeepStep()], Model(), 2, **options)
        trainer.fit()
        trainer.close()
        return trainer.state.optimizers[0].param_groups[0]["lr"]

    # The rank with fewer repeats one, so both make seven passes.
    assert ranks.run(case) == [pytest.approx(0.05 * 0.9**7)] * 2


class Limited(Model):
    """The last rank has room for three rows."""

    def forward(self, x):
        output = super().forward(x)
        if len(x) > 3 and ranks.rank() == 1:
            raise torch.OutOfMemoryError("CUDA out of memory. (injected)")
        return output


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
def test_predict_is_split(engine):
    def predict(kind, callbacks):
        trainer = composer_runs.trainer(engine, callbacks, kind(), 1)
        outputs = trainer.predict(composer_runs.loader(2))
        trainer.close()
        return outputs

    for found, expected in ranks.run(lambda: (predict(Limited, [KeepStep()]), predict(Model, []))):
        assert len(expected) == 2
        torch.testing.assert_close(found, expected)


def test_under_auto_a_loss_that_nothing_else_saves_is_split_as_composer_splits_it():
    class Both(Limited, Contrastive):
        pass

    def run(kind, size, callbacks):
        trainer = composer_runs.trainer("ddp", callbacks, kind(), 2, device_train_microbatch_size=size)
        trainer.fit()
        trainer.close()
        return composer_runs.weights(trainer)

    def case():
        with pytest.warns(UserWarning, match="split as 'auto' splits it"):
            return run(Both, "auto", [KeepStep()]), run(Contrastive, 2, [])

    for found, expected in ranks.run(case):
        toy.assert_same([found], expected)


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("size", ["auto", 4])
@pytest.mark.in_ci(engine=["fsdp1"])
def test_a_stock_model_is_split_by_its_tokens_and_has_its_head_cut(engine, size):
    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes)
        )

    def batch(step, rank):
        ids = torch.randint(64, (4, 12), generator=torch.Generator().manual_seed(10 * step + rank))
        return {
            "input_ids": ids,
            "labels": ids.masked_fill(torch.arange(12) < 3 * torch.arange(4)[:, None], -100),
        }

    def run_out(_, __, output):
        if ranks.rank() and torch.is_grad_enabled() and len(output.logits) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory. (injected)")

    def case():
        model = HuggingFaceModel(
            build(), use_logits=True, metrics=[LanguageCrossEntropy()], shift_labels=True
        )
        model.fault = toy.Fault()
        model.model.register_forward_hook(run_out)
        batches = [batch(step, ranks.rank()) for step in range(2)]
        rows = [
            dict(zip(each, row, strict=True)) for each in batches for row in zip(*each.values(), strict=True)
        ]
        options = {
            "train_dataloader": composer_runs.local_loader(rows, 4),
            "loggers": (logger := InMemoryLogger()),
        }
        trainer = composer_runs.trainer(
            engine, [KeepStep()], model, 2, device_train_microbatch_size=size, **options
        )
        trainer.fit()
        trainer.close()
        return composer_runs.weights(trainer), logger.most_recent_values.get("keepstep/head_chunks")

    if (engine, size) == ("fsdp2", "auto"):
        pytest.skip("Composer refuses 'auto' under FSDP2.")
    weights, chunks = zip(*ranks.run(case), strict=True)
    expected = toy.reference(2, model=build(), loss=lambda model, rows: model(**rows).loss, data=batch)
    toy.assert_same(weights, expected, "model.")
    assert chunks[0] == (None if size == "auto" else 8)
