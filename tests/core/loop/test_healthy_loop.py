import contextlib

import pytest
import torch

from keepstep.loop import Guarded
from support import engines, ranks, toy, traces


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_module_hooks_see_the_same_in_the_same_order(engine):
    def trace_of(is_guarded):
        trace = []
        net = toy.Net()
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


def test_the_profiler_sees_the_models_collectives_and_no_vote():
    def case():
        model, optimizer = engines.wrap("ddp", toy.Net())
        schedule = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=3)
        names = set()
        profile = torch.profiler.profile(
            schedule=schedule, on_trace_ready=lambda done: names.update(each.name for each in done.events())
        )
        with Guarded(model, optimizer) as guarded, profile:
            for step in range(12):
                guarded.backward(lambda x: toy.error(model(x), x), toy.batch(step))
                guarded.step()
                profile.step()
        assert {name for name in names if name.startswith("gloo:")} == {"gloo:all_reduce"}
        return engines.full_weights(model)

    toy.assert_same(ranks.run(case), toy.reference(12))
