import contextlib

import pytest

from keepstep.loop import Guarded
from support import engines, faults, ranks, toy, traces

ENGINES = engines.cases("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3")


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_module_hooks_see_the_same_in_the_same_order(engine):
    def trace_of(is_guarded):
        trace, net = [], toy.Net()
        traces.record_module_hooks(net, trace)
        model, optimizer = engines.wrap(engine, net)
        optimizer.register_step_pre_hook(
            lambda *_: trace.append(("step", traces.model_state(model, [optimizer])))
        )
        with Guarded(model, optimizer) if is_guarded else contextlib.nullcontext() as guarded:
            for step in range(4):
                if is_guarded:
                    guarded.backward(
                        lambda x: toy.error(model(x), x), toy.batch(step), accumulate=not step % 2
                    )
                else:
                    with model.no_sync() if engine == "ddp" and not step % 2 else contextlib.nullcontext():
                        toy.error(model(toy.batch(step)), toy.batch(step)).backward()
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
        return trace

    for guarded, bare in ranks.run(lambda: (trace_of(True), trace_of(False))):
        traces.assert_same_trace(guarded, bare)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_failed_attempt_is_freed_before_the_retry(engine):
    def weights_after(phase):
        budget = faults.ActivationBudget(net := toy.Net(), phase)
        model, optimizer = engines.wrap(engine, net)
        with Guarded(model, optimizer) as guarded:
            for step in range(2):
                guarded.backward(lambda x: toy.error(model(x), x), toy.batch(step))
                guarded.step()
        budget.assert_one_clean_retry()
        return engines.full_weights(model)

    for weights in ranks.run(lambda: [weights_after(phase) for phase in ("forward", "backward")]):
        toy.assert_same(weights, toy.reference(2))
