"""Which modules TrainMode wakes, and which it holds."""

import copy
import io
import pickle
import pickletools

import pytest
import torch
from torch import nn

import keepstep
from keepstep.loop import Guarded


def block(frozen=False):
    return nn.Sequential(nn.Linear(2, 2), nn.Dropout()).requires_grad_(not frozen)


def holder(**modules):
    module = nn.Module()
    for name, child in modules.items():
        module.add_module(name, child)
    return module


def step(guarded, model):
    """The names of the modules that are in eval mode during a step."""
    asleep = set()

    def loss(_):
        asleep.update(name for name, module in model.named_modules() if not module.training)
        return sum(parameter.sum() for parameter in model.parameters())

    guarded.backward(loss, torch.zeros(1))
    return asleep


def asleep_in_step(model, optimizer=None, **options):
    with Guarded(model, optimizer, **options) as guarded:
        return step(guarded, model)


def whole(name):
    return {name, f"{name}.0", f"{name}.1"}


def test_frozen_layers_of_a_model_that_trains_wake_with_it():
    assert asleep_in_step(holder(net=nn.Sequential(block(frozen=True), block()).eval())) == set()


def test_a_frozen_part_that_was_singled_out_stays():
    assert asleep_in_step(holder(net=nn.Sequential(block(frozen=True).eval(), block()))) == whole("net.0")


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: holder(net=block(), other=block(True)), "other"),
        (lambda: holder(models=nn.ModuleDict({"a": block(), "b": block(True)})), "models.b"),
        (lambda: holder(pair=holder(student=block(), teacher=block(True))), "pair.teacher"),
    ],
)
def test_a_teacher_stays_when_everything_starts_in_eval(build, name):
    assert asleep_in_step(build().eval()) == whole(name)


def test_a_teacher_that_is_only_left_out_of_the_optimizer_stays():
    model = holder(net=block().eval(), other=block().eval())
    assert asleep_in_step(model, torch.optim.SGD(model.net.parameters())) == whole("other")


def test_only_frozen_batch_norm_stays():
    net = nn.Sequential(
        nn.BatchNorm1d(2).requires_grad_(False), nn.BatchNorm1d(2), nn.BatchNorm1d(2, affine=False)
    )
    assert asleep_in_step(holder(net=net.eval())) == {"net.0"}


def test_stray_calls_of_eval_and_train_are_undone():
    norm = nn.BatchNorm1d(2).requires_grad_(False)
    model = holder(net=nn.Sequential(block(), norm), teacher=block(True).eval(), noisy=block(True))
    with Guarded(model) as guarded:
        for stray in (model.eval, model.train, model.net.eval):
            stray()
            assert step(guarded, model) == whole("teacher")


def test_freezing_and_unfreezing_are_followed():
    model = holder(net=block(), backbone=block())
    with Guarded(model) as guarded:
        model.backbone.requires_grad_(False).eval()
        assert step(guarded, model) == whole("backbone")
        model.backbone.requires_grad_(True)
        assert step(guarded, model) == set()
        model.added = block().eval()
        assert step(guarded, model) == set()


def test_a_models_own_train_method_has_the_last_word():
    class KeepsNormInEval(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    assert asleep_in_step(holder(net=KeepsNormInEval(nn.BatchNorm1d(2), block()).eval())) == {"net.0"}


def test_keep_eval_takes_patterns():
    model = holder(net=nn.Sequential(block(), block()))
    assert asleep_in_step(model, train_mode={"keep_eval": ["net.*.1"]}) == {"net.0.1", "net.1.1"}


def test_a_pattern_that_matches_nothing_suggests_near_names():
    with pytest.raises(
        keepstep.ConfigurationError, match=r"'techer' matches no module.*Did you mean 'teacher'"
    ):
        asleep_in_step(holder(net=block(), teacher=block()), train_mode={"keep_eval": "techer"})


def test_each_change_is_told_once_by_name(caplog):
    model = holder(net=block(), teacher=block(True).eval())
    with Guarded(model) as guarded:
        for _ in range(3):
            model.net.eval()
            step(guarded, model)
    (message,) = caplog.messages
    assert "put net in train mode. Left in eval: teacher." in message


@pytest.mark.parametrize("generates", [True, False])
def test_eval_inside_a_step_is_undone_only_after_a_pass_without_gradients(generates):
    model = holder(net=block())

    def loss(x):
        model.net.eval()
        if generates:
            with torch.no_grad():
                model.net(x)
        return model.net(x).sum()

    with Guarded(model) as guarded:
        guarded.backward(loss, torch.ones(1, 2))
    assert model.net.training == generates


def test_a_copy_made_during_the_run_holds_nothing_of_keepstep():
    model = holder(net=block())
    file = io.BytesIO()
    with Guarded(model) as guarded:
        step(guarded, model)
        pickle.dump(model, file)
        assert copy.deepcopy(model).net.eval()(torch.ones(2)).shape == (2,)
    assert not any("keepstep" in str(argument) for _, argument, _ in pickletools.genops(file.getvalue()))
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_teacher_with_a_tied_head_is_held():
    head = nn.Linear(2, 2)
    model = holder(student=holder(body=block(), head=head), teacher=holder(body=block(True), head=head))
    model.teacher.eval()
    assert asleep_in_step(model) == {"teacher", *whole("teacher.body")}


@pytest.mark.parametrize("calls_train", [False, True])
def test_after_generating_inner_layers_train_and_the_teacher_does_not(calls_train):
    model = holder(student=block(), teacher=block(True).eval())
    modes = []

    def loss(x):
        with torch.no_grad():
            model.eval().student(x)
        if calls_train:
            model.train()
        output = model.student[0](x) + model.teacher(x)
        modes.append((model.student[1].training, model.teacher[1].training))
        return output.sum()

    with Guarded(model) as guarded:
        guarded.backward(loss, torch.zeros(1, 2))
    assert modes == [(True, False)]


def network():
    """As the top module of a plain loop, with layers for children."""
    return holder(
        norm=nn.BatchNorm1d(2), drop=nn.Dropout(), body=nn.Sequential(block(), block()), head=block()
    )


@pytest.mark.parametrize("name", ["norm", "drop", "head", "body.1", "body.1.1"])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("is_early", [False, True])
def test_a_part_that_trains_stays_in_eval_if_it_was_singled_out(name, is_nested, is_early):
    model = holder(net=network()) if is_nested else network()
    name = "net." * is_nested + name
    part = model.get_submodule(name)
    inside = {path for path, _ in part.named_modules(prefix=name)}
    part.train(not is_early)
    with Guarded(model) as guarded:
        step(guarded, model)
        part.eval()
        assert step(guarded, model) == inside
        model.eval()  # as before generating
        assert step(guarded, model) == inside
        part.train()
        assert step(guarded, model) == set()
        model.eval()
        assert step(guarded, model) == set()


def test_batch_norm_whose_scale_thaws_keeps_its_statistics():
    model = holder(net=network())
    model.net.norm.requires_grad_(False).eval()
    with Guarded(model) as guarded:
        step(guarded, model)
        model.net.norm.requires_grad_(True)
        assert step(guarded, model) == {"net.norm"}


@pytest.mark.parametrize(("name", "asleep"), [("teacher", set()), ("teacher.1", {"teacher", "teacher.0"})])
def test_a_teacher_that_is_woken_on_purpose_stays_awake(name, asleep):
    model = holder(net=block(), teacher=block(True).eval())
    with Guarded(model) as guarded:
        assert step(guarded, model) == whole("teacher")
        model.get_submodule(name).train()
        assert step(guarded, model) == step(guarded, model) == asleep


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_model_in_eval_but_for_its_batch_norm_stays_so(is_nested):
    net = network().eval()
    net.norm.train()
    model = holder(net=net) if is_nested else net
    asleep = {name for name, module in model.named_modules() if not module.training}
    with Guarded(model) as guarded:
        assert step(guarded, model) == step(guarded, model) == asleep


def test_a_model_in_eval_but_for_a_new_head_is_woken():
    model = network().eval()
    model.head = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
    with Guarded(model) as guarded:
        assert step(guarded, model) == set()
