"""The checkpoints of accelerate and of Fabric keep keepstep's state, and load with it or without."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from keepstep.loop import Guarded
from support import prepared, ranks, toy

pytestmark = pytest.mark.current

BATCHES = 5
EPOCHS = 3


class Script:
    """It has dropout and a shuffled loader, so that only an exact resume ends on the same weights."""

    def __init__(self, seed, fault):
        self.net = toy.Net(fault, seed)
        self.net.head = nn.Sequential(nn.Dropout(0.2), self.net.head)
        self.trained = 0

    def loss(self, x):
        self.trained += torch.is_grad_enabled()
        return toy.error(self.model(x), x)

    def run(self, first_epoch=0, save_at=(), load=None, **options):
        """A checkpoint is named by its epoch and batch. It is loaded before the block, or inside it."""
        if load and not options.get("is_inside"):
            self.load(load)
        is_inside = options.pop("is_inside", False)
        with Guarded(self.model, self.optimizer, **self.argument, **options) as guarded:
            if is_inside:
                self.load(load)
            for epoch in range(first_epoch, EPOCHS):
                for index, batch in enumerate(guarded.batches(self.loader, epoch=epoch)):
                    guarded.backward(self.loss, batch)
                    guarded.step()
                    if (epoch, index) in save_at:
                        self.save(f"{epoch}-{index}")
                if (epoch, "end") in save_at:
                    self.save(f"{epoch}-end")
        return prepared.weights(self.model)


class WithAccelerate(Script):
    def __init__(self, engine, seed=0, fault=None, **loader_options):
        import accelerate

        config = accelerate.DataLoaderConfiguration(**loader_options, data_seed=1)
        self.accelerator = prepared.accelerator_for(engine, 2, dataloader_config=config)
        super().__init__(seed, fault)
        loader = DataLoader(prepared.rows(BATCHES), batch_size=toy.BATCH, shuffle=True)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(
            self.net, toy.sgd(self.net.parameters()), loader
        )
        self.argument = {"accelerator": self.accelerator}
        torch.manual_seed(seed + ranks.rank())

    def save(self, name):
        self.accelerator.save_state(name)

    def load(self, name):
        self.accelerator.wait_for_everyone()
        self.accelerator.load_state(name)


class WithFabric(Script):
    def __init__(self, fabric, seed=0, fault=None, is_stateful=False):
        from torchdata.stateful_dataloader import StatefulDataLoader

        super().__init__(seed, fault)
        self.fabric = fabric
        if "DeepSpeed" in type(fabric.strategy).__name__:
            self.model, self.optimizer = fabric.setup(self.net, toy.sgd(self.net.parameters()))
        else:
            self.model = fabric.setup_module(self.net)
            self.optimizer = fabric.setup_optimizers(toy.sgd(self.model.parameters()))
        kind = StatefulDataLoader if is_stateful else DataLoader
        self.loader = fabric.setup_dataloaders(kind(prepared.rows(BATCHES), toy.BATCH, shuffle=True))
        self.argument = {"fabric": fabric}
        torch.manual_seed(seed + ranks.rank())

    def save(self, name):
        self.fabric.save(name, {"model": self.model, "optimizer": self.optimizer})

    def load(self, name):
        return self.fabric.load(name, {"model": self.model, "optimizer": self.optimizer})


def assert_exact_resumes(make, caplog, **options):
    """Resumes within an epoch, after its last batch and between two, each time from other seeds."""
    expected = make(0).run(save_at=[(1, 1), (1, 4), (1, "end")], **options)
    for name, first_epoch, left in [("1-1", 1, 8), ("1-4", 1, 5), ("1-4", 2, 5), ("1-end", 2, 5)]:
        script = make(7)
        found = script.run(first_epoch, load=name, is_inside=name == "1-end", **options)
        assert script.trained == left, (name, caplog.text)
        prepared.assert_equal(found, expected)
    assert "may differ" not in caplog.text


@pytest.mark.parametrize("engine", prepared.ENGINES)
@pytest.mark.in_ci(engine=[None, "ddp", "zero2"])
@pytest.mark.oldest(engine=[None])
def test_a_resume_by_load_state_is_exact(engine, caplog):
    def case():
        assert_exact_resumes(lambda seed: WithAccelerate(engine, seed), caplog)

    ranks.run(case, prepared.world_of(engine))


@pytest.mark.parametrize("option", ["dispatch_batches", "use_seedable_sampler", "use_stateful_dataloader"])
@pytest.mark.parametrize("engine", [None, "ddp"])
@pytest.mark.in_ci(engine=["ddp"])
@pytest.mark.oldest(option=["use_stateful_dataloader"], engine=["ddp"])
def test_and_so_with_each_of_accelerates_loaders(engine, option, caplog):
    options = {option: True, "use_seedable_sampler": option != "dispatch_batches"}

    def case():
        assert_exact_resumes(lambda seed: WithAccelerate(engine, seed, **options), caplog)

    ranks.run(case, prepared.world_of(engine))


@pytest.mark.parametrize("engine", [None, "ddp", "fsdp2", "zero2"])
@pytest.mark.in_ci(engine=[None, "ddp"])
@pytest.mark.oldest(engine=[None])
def test_a_resume_by_fabrics_load_is_exact(engine, caplog):
    def case():
        fabric = prepared.fabric_for(engine)
        assert_exact_resumes(lambda seed: WithFabric(fabric, seed), caplog)

    ranks.run(case, prepared.world_of(engine))


def test_one_rank_may_load_an_earlier_checkpoint_after_training():
    def case():
        script = WithAccelerate("ddp")
        with Guarded(script.model, script.optimizer, **script.argument) as guarded:
            for index, batch in enumerate(guarded.batches(script.loader, epoch=0)):
                guarded.backward(script.loss, batch)
                guarded.step()
                if index == 1:
                    script.save("best")
                    best = script.net.head[1].weight.detach().clone()
            if ranks.rank() == 0:
                script.accelerator.load_state("best")
        return torch.equal(script.net.head[1].weight, best)

    assert ranks.run(case) == [True, False]


def test_a_loop_that_finds_its_place_from_its_seed_gets_the_same_batches():
    """So do litgpt's loops."""

    def run(fabric, done):
        script = WithFabric(fabric)
        if done:
            script.load("saved")
        seen = []
        with Guarded(script.model, script.optimizer, fabric=fabric) as guarded:
            for index, batch in enumerate(script.loader):
                if index < done:
                    continue
                seen.append(batch)
                guarded.backward(script.loss, batch)
                guarded.step()
                if index == 1:
                    script.save("saved")
        return seen

    def case():
        fabric = prepared.fabric_for(None)
        return run(fabric, 0), run(fabric, 2)

    ((unbroken, resumed),) = ranks.run(case, 1)
    assert torch.equal(torch.cat(resumed), torch.cat(unbroken[2:]))


@pytest.mark.parametrize("engine", [None, "ddp"])
def test_fabrics_wrapper_does_not_hide_a_loaders_state(engine, caplog):
    def case():
        fabric = prepared.fabric_for(engine)
        scripts = []

        def make(seed):
            scripts.append(WithFabric(fabric, seed, is_stateful=True))
            loader = scripts[-1].loader._dataloader
            load = loader.load_state_dict
            loader.load_state_dict = lambda state: (given.append(state), load(state))
            return scripts[-1]

        given = []
        assert_exact_resumes(make, caplog, exact_resume={"same_data": True})
        # The state lacks the order of a random sampler that Fabric has wrapped in a distributed one.
        assert bool(given) == (engine is None)

    ranks.run(case, prepared.world_of(engine))


def makers(framework, engine):
    if framework == "accelerate":
        return lambda **options: WithAccelerate(engine, **options)
    fabric = prepared.fabric_for(engine)
    return lambda **options: WithFabric(fabric, **options)


@pytest.mark.parametrize("framework", ["accelerate", "fabric"])
def test_checkpoints_load_without_keepstep_and_the_reverse(framework, caplog):
    def case():
        make = makers(framework, "ddp")
        expected = make().run(save_at=[(2, "end")])
        stock = make(seed=7)
        stock.load("2-end")
        prepared.assert_equal(prepared.weights(stock.model), expected)
        stock.save("stock")
        prepared.assert_equal(make(seed=8).run(EPOCHS, load="stock"), expected)
        make().run(2, load="stock")
        return caplog.text

    assert "the state has no record of the place in the epoch" in ranks.run(case)[0]


@pytest.mark.parametrize("framework", ["accelerate", "fabric"])
def test_the_remedies_are_kept_and_taken_up_only_once(framework):
    def case():
        make = makers(framework, None)
        declared = {"auto_microbatch": {"weight": "samples"}}
        fault = toy.Fault("backward", -1, ranks=(0,), times=toy.UNTIL_SPLIT)
        make(fault=fault).run(2, save_at=[(2, 1)], **declared)
        script = make()
        script.load("2-1")
        found = []
        for _ in range(2):
            sizes = []
            with (
                script.net.register_forward_pre_hook(lambda _, args, sizes=sizes: sizes.append(len(args[0]))),
                Guarded(script.model, script.optimizer, **script.argument, **declared) as guarded,
            ):
                guarded.backward(script.loss, toy.batch(0), accumulate=False)
                guarded.step()
            found.append(max(sizes))
        return found

    assert ranks.run(case, 1) == [[toy.BATCH // 2, toy.BATCH]]


def test_one_rank_may_call_save_state_alone(caplog):
    class SavingAlone(WithAccelerate):
        def save(self, name):
            if self.accelerator.is_main_process:
                super().save(name)

    def case():
        SavingAlone("ddp").run(2, save_at=[(2, 1)])
        script = WithAccelerate("ddp")
        script.run(2, load="2-1")
        return script.trained, caplog.text

    (trained, log), _ = ranks.run(case)
    assert trained == BATCHES and "no record of the place" in log


@pytest.mark.parametrize("fault", ["damaged", "left from an earlier checkpoint"])
def test_a_file_that_does_not_belong_costs_only_the_place(fault):
    def case():
        script = WithAccelerate(None)
        script.run(2, save_at=[(2, 1)])
        if fault == "damaged":
            Path("2-1/keepstep_rank0.pt").write_bytes(b"half of it")
        else:
            script.save("2-1")
        script = WithAccelerate(None)
        with pytest.warns(UserWarning, match=f"keepstep_rank0.pt is {fault}"):
            script.run(2, load="2-1")
        return script.trained

    assert ranks.run(case, 1) == [BATCHES]


def test_weights_that_are_published_or_fine_tuned_carry_no_state():
    def case():
        fabric = prepared.fabric_for(None)
        script = WithFabric(fabric)
        script.run(2, save_at=[(2, 1)])
        with Guarded(script.model, script.optimizer, fabric=fabric):
            fabric.save("published", {"model": script.model})
        assert list(torch.load("published")) == ["model"]
        script = WithFabric(fabric)
        fabric.load("2-1", {"model": script.model})
        script.run(2)
        return script.trained

    assert ranks.run(case, 1) == [BATCHES]


@pytest.mark.full_only
def test_a_load_is_seen_if_the_framework_is_imported_after_keepstep():
    code = """if True:
        import sys, torch
        from keepstep.loop import Guarded
        assert "accelerate" not in sys.modules
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True)
        net = torch.nn.Linear(2, 2)
        model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1))
        with Guarded(model, optimizer, accelerator=accelerator) as guarded:
            guarded.backward(lambda x: model(x).sum(), torch.ones(2, 2))
            guarded.step()
            accelerator.save_state("saved")
        accelerator.load_state("saved")
        with Guarded(model, optimizer, accelerator=accelerator) as guarded:
            print(guarded.state_dict()["batches"])
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1"]
