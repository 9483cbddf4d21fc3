"""A healthy run is the same with and without keepstep: its events, what they see, and its warnings."""

import warnings

import pytest
import torch
import torchmetrics
from composer import Callback, Evaluator

from keepstep_composer import KeepStep
from support import composer_runs, ranks, routes, toy, traces


class Measured(composer_runs.Model):
    def get_metrics(self, is_train=False):
        return {"mean": torchmetrics.MeanMetric()}

    def update_metric(self, batch, outputs, metric):
        metric.update(outputs.detach())


class Recorder(Callback):
    def __init__(self):
        self.trace = []

    def run_event(self, event, state, logger):
        stamp = [int(state.timestamp.batch), int(state.timestamp.sample), int(state.eval_timestamp.sample)]
        shown = traces.seen([state.batch, state.outputs, state.loss, state.device_train_microbatch_size])
        self.trace.append((event.name, stamp, shown, traces.model_state(state.model, state.optimizers)))


@pytest.mark.parametrize("size", [toy.BATCH, 3])
@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.in_ci(size=[3])
def test_every_event_sees_the_same_in_the_same_order(engine, size):
    def case(callbacks):
        model = Measured()
        recorder = Recorder()
        traces.record_module_hooks(model.net, recorder.trace)
        evaluator = Evaluator(
            label="held", dataloader=composer_runs.loader(2), device_eval_microbatch_size=size
        )
        options = {"device_train_microbatch_size": size, "eval_dataloader": evaluator, "eval_interval": "2ba"}
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            trainer = composer_runs.trainer(engine, [recorder, *callbacks], model, steps=3, **options)
            trainer.fit()
        weights = traces.seen(composer_runs.weights(trainer))
        return [*recorder.trace, ("weights", weights), ("warnings", {str(each.message) for each in said})]

    for guarded, bare in zip(ranks.run(lambda: case([KeepStep()])), ranks.run(lambda: case([])), strict=True):
        traces.assert_same_trace(guarded, bare)


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
def test_after_backward_sees_the_whole_gradient_when_ranks_skip_layers(engine):
    def case():
        model = composer_runs.Model()
        recorder = Recorder()
        model.net = routes.Skipping()
        loader = composer_runs.local_loader(torch.cat([routes.routed_batch(step) for step in range(3)]))
        options = {"train_dataloader": loader, "device_train_microbatch_size": toy.BATCH}
        composer_runs.trainer(engine, [recorder, KeepStep()], model, steps=3, **options).fit()
        return [
            [e[3][0] for e in recorder.trace if e[0] == name]
            for name in ("AFTER_BACKWARD", "AFTER_TRAIN_BATCH")
        ]

    for early, late in ranks.run(case):
        assert len(early) == 3 and early == late
