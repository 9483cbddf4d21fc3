"""Steps that call more than one distributed model, and ranks that hold the same data."""

import contextlib
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import keepstep
from keepstep._engines import topology
from keepstep._engines.topology import Topology
from keepstep._heap import instances_of
from keepstep.loop import Guarded
from keepstep_lightning import KeepStep
from support import engines, lightning_runs, ranks, toy


def distillation(student, teacher, x):
    output = student(x)
    with torch.no_grad():
        target = teacher(x)
    return (output - target).square().mean()


@pytest.mark.parametrize("engine", engines.cases("fsdp1", "fsdp2", "zero3"))
def test_a_teacher_that_is_sharded_on_its_own_is_reset_too(engine):
    def weights(in_student, in_teacher):
        student, optimizer = engines.wrap(engine, toy.Net(in_student))
        teacher, _ = engines.wrap(engine, toy.Net(in_teacher, seed=1))
        teacher.eval()
        with Guarded(student, optimizer) as guarded:
            for step in range(3):
                in_student.now = step
                in_teacher.now = step
                guarded.backward(lambda x: distillation(student, teacher, x), toy.batch(step))
                guarded.step()
        assert (in_student.fired or in_teacher.fired) == (ranks.rank() == 1)
        return engines.full_weights(student)

    def case():
        return [weights(toy.Fault("forward", 0), toy.Fault()), weights(toy.Fault(), toy.Fault("eval", 1))]

    teacher = toy.Net(seed=1)
    for results in ranks.run(case):
        toy.assert_same(results, toy.reference(3, loss=lambda model, x: distillation(model, teacher, x)))


def adversarial_steps(generator, critic):
    """Each model's loss, given a batch. The generator's backward pass goes through the critic."""
    return [lambda x: toy.error(critic(generator(x)), x), lambda x: toy.error(critic(x), -x)]


def adversarial_reference(steps):
    models = [toy.Net(), toy.Net(seed=1)]
    optimizers = [toy.sgd(model.parameters()) for model in models]
    for step in range(steps):
        for loss, optimizer in zip(adversarial_steps(*models), optimizers, strict=True):
            optimizer.zero_grad()
            for rank in range(2):
                (loss(toy.batch(step, rank)) / 20).backward()
            optimizer.step()
    return [{name: p.detach() for name, p in model.named_parameters()} for model in models]


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.in_ci(engine=["ddp", "fsdp2"])
def test_two_guarded_models_of_which_one_calls_the_other(engine):
    def weights(*faults):
        pairs = [engines.wrap(engine, toy.Net(fault, seed)) for seed, fault in enumerate(faults)]
        models, optimizers = zip(*pairs, strict=True)
        with contextlib.ExitStack() as stack:
            guards = [stack.enter_context(Guarded(*pair)) for pair in pairs]
            for step in range(3):
                for fault in faults:
                    fault.now = step
                for index, loss in enumerate(adversarial_steps(*models)):
                    optimizers[index].zero_grad()
                    guards[index].backward(lambda x, loss=loss: loss(x) / 10, toy.batch(step))
                    guards[index].step()
        assert any(fault.fired for fault in faults) == (ranks.rank() == 1)
        return [engines.full_weights(model) for model in models]

    def case():
        in_generator = toy.Fault("backward", 1)
        in_critic = toy.Fault("backward", 2, skip=1)
        return [
            weights(in_generator, toy.Fault()),
            weights(toy.Fault(), toy.Fault("backward", 1)),
            weights(toy.Fault(), in_critic),
        ]

    expected = adversarial_reference(3)
    for results in ranks.run(case):
        for found, reference in zip(zip(*results, strict=True), expected, strict=True):
            toy.assert_same(found, reference)


@pytest.mark.parametrize("is_called", [False, True])
def test_another_models_waiting_gradient_is_kept_or_the_redo_is_refused(is_called):
    def case():
        fault = toy.Fault("backward", now=0)
        model, optimizer = engines.wrap("fsdp2", toy.Net(fault))
        other, _ = engines.wrap("fsdp2", toy.Net())
        with Guarded(model, optimizer) as guarded:
            other(toy.batch(0)).sum().backward()
            before = other.head.bias.grad.full_tensor()
            guarded.backward(lambda x: toy.error(other(model(x)) if is_called else model(x), x), toy.batch(0))
        return torch.equal(other.head.bias.grad.full_tensor(), before), fault.fired

    if is_called:
        assert all(
            e.startswith("OutOfMemoryError") and "another model under FSDP2" in e for e in ranks.errors(case)
        )
    else:
        assert ranks.run(case) == [(True, False), (True, True)]


def count_searches():
    """Returns a list that gains an item each time this rank searches all objects for other models."""
    searches = []

    def search(kind):
        searches.append(kind)
        return instances_of(kind)

    topology.instances_of = search
    return searches


def test_a_training_loop_searches_once_and_does_not_keep_a_dead_model():
    def case():
        searches = count_searches()
        model, optimizer = engines.wrap("fsdp2", toy.Net())
        critic, _ = engines.wrap("fsdp2", toy.Net())
        dead = weakref.ref(engines.wrap("fsdp2", toy.Net())[0])  # Its hooks keep it in a cycle.
        with Guarded(model, optimizer) as guarded:
            for step in range(3):
                guarded.backward(lambda x: toy.error(critic(model(x)), x), toy.batch(step))
                guarded.step()
            return len(searches), dead() is None

    assert ranks.run(case) == [(1, True)] * 2


@pytest.mark.parametrize("failing_ranks", [(), (1,)])
def test_an_evaluation_searches_only_after_a_failure_and_still_restores_another_model(failing_ranks):
    def case():
        searches = count_searches()
        fault = toy.Fault("eval", 0, ranks=failing_ranks, now=0)
        critic, _ = engines.wrap("ddp", nn.BatchNorm1d(toy.WIDTH))

        class Judged(lightning_runs.Module):
            def validation_step(self, x):
                self(critic(x))

        lightning_runs.trainer("ddp", [KeepStep()]).validate(Judged(fault), toy.loader(2))
        assert fault.fired == (ranks.rank() in failing_ranks)
        return bool(searches), critic.module.num_batches_tracked.item()

    assert ranks.run(case) == [(bool(failing_ranks), 2)] * 2


def tensor_parallel(net, mesh):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    for block in net.blocks:
        parallelize_module(block, mesh, plan)
    return net


def test_tensor_parallel_ranks_recover_together():
    def case():
        engines.join()
        fault = toy.Fault("backward", 1)
        net = tensor_parallel(toy.Net(fault), init_device_mesh("cpu", (2,)))
        with pytest.warns(UserWarning, match="Lockstep is off: blocks.0.up is tensor parallel"):
            guarded = Guarded(net, toy.sgd(net.parameters())).__enter__()
        with contextlib.ExitStack() as stack:
            stack.push(guarded)
            for fault.now in range(3):
                guarded.backward(lambda x: toy.error(net(x), x), toy.batch(fault.now, 0))
                guarded.step()
        assert fault.fired == (ranks.rank() == 1)
        return engines.full_weights(net)

    toy.assert_same(ranks.run(case), toy.reference(3, world=1))


def test_which_ranks_hold_the_same_data_and_how_many_average():
    def case():
        engines.join()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        found = Topology(engines.shard(tensor_parallel(toy.Net(), mesh["tensor"]), mesh=mesh["data"]))
        return found.averaging_ranks, found.same_data["blocks.0.up"], "head" in found.same_data

    assert ranks.run(case, 4) == [(2, [0, 1], False)] * 2 + [(2, [2, 3], False)] * 2


def test_a_rank_does_not_redo_alone_what_may_have_called_a_sharded_model():
    def case():
        teacher, _ = engines.wrap("fsdp2", toy.Net())
        student = toy.Net(toy.Fault("backward", ranks=(0, 1), now=0))
        with pytest.raises(keepstep.OutOfMemoryError, match="runs it alone"), Guarded(student) as guarded:
            guarded.backward(lambda x: distillation(student, teacher, x), toy.batch(0))

    ranks.run(case)


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp1", "fsdp2", "zero2", "zero3"))
def test_a_backward_pass_outside_the_window_is_not_lost(engine):
    def case(outside_before):
        fault = toy.Fault("backward", 1)
        model, optimizer = engines.wrap(engine, toy.Net(fault), accumulate=3)
        backward = model.backward if model is optimizer else torch.Tensor.backward
        refusal = pytest.raises(keepstep.OutOfMemoryError, match="it would lose gradients")
        with refusal, Guarded(model, optimizer) as guarded:
            for step in range(2):
                if step == outside_before:
                    fault.now = -1
                    backward(model(toy.batch(9)).sum())
                fault.now = step
                guarded.backward(lambda x: toy.error(model(x), x), toy.batch(step), accumulate=True)
                if model is optimizer:
                    guarded.step()

    ranks.run(lambda: [case(step) for step in range(2)])


def test_a_backward_pass_after_the_optimizers_step_is_not_lost():
    fault = toy.Fault("backward", 1, ranks=(0,), now=0)
    net = toy.Net(fault)
    refusal = pytest.raises(keepstep.OutOfMemoryError, match="it would lose gradients")
    with refusal, Guarded(net, toy.sgd(net.parameters())) as guarded:
        guarded.backward(lambda x: toy.error(net(x), x), toy.batch(0))
        guarded.step()
        net(toy.batch(9)).sum().backward()
        fault.now = 1
        guarded.backward(lambda x: toy.error(net(x), x), toy.batch(1))


def test_gradients_that_were_set_to_zero_are_no_loss():
    def weights(fault):
        net = toy.Net(fault)
        optimizer = toy.sgd(net.parameters())
        with Guarded(net, optimizer) as guarded:
            for fault.now in range(3):
                optimizer.zero_grad(set_to_none=False)
                guarded.backward(lambda x: toy.error(net(x), x), toy.batch(fault.now))
                optimizer.step()
        return dict(net.named_parameters())

    toy.assert_same([weights(toy.Fault("backward", 2, ranks=(0,)))], toy.reference(3, world=1))
