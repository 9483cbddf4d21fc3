from pathlib import Path

import pytest
from composer import Callback, Evaluator
from composer.checkpoint.load import load_checkpoint
from composer.checkpoint.save import save_model_to_disk
from composer.utils import dist
from torch.distributed.fsdp._flat_param import FlatParamHandle

from keepstep_composer import SyncHooks
from support import composer_runs, ranks, toy
from support.composer_runs import CHECKPOINTS, Model


class CountHooks(Callback):
    most = 0

    def before_forward(self, state, logger):
        for module in state.model.modules():
            for hooks in (module._forward_pre_hooks, module._backward_pre_hooks, module._backward_hooks):
                self.most = max(self.most, len(hooks))


def finish(trainer, fault, **options):
    counter = CountHooks()
    trainer.state.callbacks.append(counter)
    trainer.fit(**options)
    assert fault.fired == (ranks.rank() == 1)
    assert counter.most == 1
    return composer_runs.weights(trainer)


def evaluator():
    return Evaluator(label="val", dataloader=composer_runs.loader(1), eval_interval="5ba")


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize(("step", "block"), [(0, 0), (6, 0), (6, 1), (6, 2)])
@pytest.mark.in_ci(block=[0])
def test_one_rank_recovers_on_any_batch(place, step, block):
    def case():
        fault = toy.Fault(place, step, block)
        return finish(composer_runs.trainer(callbacks=[SyncHooks()], model=Model(fault)), fault)

    toy.assert_same(ranks.run(case), composer_runs.reference())


def test_control_a_late_failure_is_not_survived():
    class Announcing(toy.Fault):
        def visit(self, *where):
            try:
                super().visit(*where)
            finally:
                if self.fired:
                    Path("fired").touch()

    def case():
        composer_runs.trainer(model=Model(Announcing("forward", 6))).fit()

    statuses = {outcome.status for outcome in ranks.outcomes(case, grace=3, stalls_after=Path("fired"))}
    assert Path("fired").exists() and statuses & {"hang", "abort"} and "ok" not in statuses


@pytest.mark.parametrize("place", ["forward", "loss", "backward"])
@pytest.mark.parametrize("children", [1, 2])
@pytest.mark.in_ci(children=[2], place=["backward"])
def test_after_eval(place, children):
    def case():
        fault = toy.Fault(place, 5)
        options = {"model": Model(fault, children), "eval_dataloader": evaluator()}
        return finish(composer_runs.trainer(callbacks=[SyncHooks()], **options), fault)

    toy.assert_same(ranks.run(case), composer_runs.reference(children=children))


def test_auto_given_only_to_fit():
    def case():
        fault = toy.Fault("forward", 0)
        trainer = composer_runs.trainer(
            callbacks=[SyncHooks()], model=Model(fault), device_train_microbatch_size=8
        )
        return finish(trainer, fault, device_train_microbatch_size="auto")

    toy.assert_same(ranks.run(case), composer_runs.reference())


def test_a_failure_to_allocate_the_gather_buffer():
    def case():
        fault = toy.Fault("gather", 5, skip=2)
        allocate = FlatParamHandle._alloc_padded_unsharded_flat_param
        FlatParamHandle._alloc_padded_unsharded_flat_param = lambda h: fault.visit("gather") or allocate(h)
        return finish(composer_runs.trainer(callbacks=[SyncHooks()], model=Model(fault)), fault)

    toy.assert_same(ranks.run(case), composer_runs.reference())


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize(("autoresume", "place"), [(False, "forward"), (True, "backward")])
@pytest.mark.in_ci(kind=["sharded"])
def test_after_a_resume(kind, autoresume, place):
    def case():
        options = {"fsdp": CHECKPOINTS[kind], "save_folder": "saved", "save_interval": "2ba"}
        first = composer_runs.trainer(steps=2, **options)
        first.fit()
        first.close()
        path = "saved/ep0-ba2" + ("" if kind == "sharded" else "-rank0.pt")
        options |= {"autoresume": True} if autoresume else {"load_path": path, "save_folder": None}
        fault = toy.Fault(place, 7)
        return finish(composer_runs.trainer(callbacks=[SyncHooks()], model=Model(fault), **options), fault)

    toy.assert_same(ranks.run(case), composer_runs.reference())


@pytest.mark.parametrize("trained", [0, 4])
def test_after_composer_checkpoint_load(trained):
    def case():
        fault = toy.Fault("forward", 5)
        trainer = composer_runs.trainer(callbacks=[SyncHooks()], model=Model(fault))
        if trained:
            trainer.fit(duration=f"{trained}ba")
        # Without overwrite, the slower rank refuses the folder that its peer has just made.
        save_model_to_disk(trainer.state.model, "saved/model", sharded_checkpoint=True, overwrite=True)
        dist.barrier()
        load_checkpoint("saved", {"sharded_checkpoint": True, "load_optimizer": False}, state=trainer.state)
        return finish(trainer, fault, duration=f"{8 - trained}ba")

    toy.assert_same(ranks.run(case), composer_runs.reference())


@pytest.mark.parametrize("setup", ["ddp", "fsdp2", "fixed size", "no attribute"])
def test_it_does_nothing_where_it_does_not_apply(setup):
    def case():
        engine = {"fixed size": "fsdp1", "no attribute": "ddp"}.get(setup, setup)
        counter = CountHooks()
        options = {"device_train_microbatch_size": 4} if setup == "fixed size" else {}
        trainer = composer_runs.trainer(engine, [SyncHooks(), counter], **options)
        if setup == "no attribute":
            del trainer.state.fsdp_modules
        trainer.eval(composer_runs.loader(1))
        trainer.fit()
        assert not trainer.state.automicrobatch_fsdp_hook_handles
        return composer_runs.weights(trainer)

    toy.assert_same(ranks.run(case), composer_runs.reference())


def test_its_hooks_are_gone_after_an_exception():
    def case():
        model = Model(toy.Fault("forward", 5, ranks=(0, 1), error=KeyError))
        original = FlatParamHandle.unshard
        trainer = composer_runs.trainer(callbacks=[SyncHooks()], model=model)
        with pytest.raises(KeyError):
            trainer.fit()
        trainer.close()
        hooks = [m for m in model.modules() if m._forward_pre_hooks or m._backward_hooks]
        return hooks == [] and FlatParamHandle.unshard is original

    assert ranks.run(case) == [True, True]
