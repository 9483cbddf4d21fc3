"""A GAN under Lightning's manual optimization, and the ways in which people write its step."""

import contextlib
import warnings

import lightning
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, wrap

from on_cpu import FSDPOnCPU
from support import devices, engines, lightning_runs, toy
from support.ranks import rank

STEPS = 6


def shard_each_child(module, units):
    """Under FSDP1 too each network must be a root, or backward would run inside the root's forward."""
    strategy = module.trainer.strategy
    for name, net in list(module.named_children()):
        if isinstance(strategy, FSDPStrategy) and "auto_wrap_policy" not in strategy.kwargs:
            setattr(
                module, name, wrap(net, auto_wrap_policy=ModuleWrapPolicy(units), device_id=devices.own())
            )
        elif module._device_mesh is not None:
            engines.shard(net, units, module.device_mesh["data_parallel"])


class Gan(lightning.LightningModule):
    """The fault is in the critic, which runs before the first optimizer step and after it."""

    def __init__(self, recipe, fault=None, is_noisy=True, optimizer=toy.sgd):
        super().__init__()
        self.automatic_optimization = False
        self.recipe = recipe
        self.fault = fault or toy.Fault()
        self.is_noisy = is_noisy
        self.make_optimizer = optimizer
        self.generator = toy.Net(seed=1)
        self.critic = toy.Net(self.fault, seed=2)
        if is_noisy:
            layers = [nn.BatchNorm1d(toy.WIDTH), nn.Dropout(0.1), self.generator.head]
            self.generator.head = nn.Sequential(*layers)
        self.turns = 0

    def configure_model(self):
        shard_each_child(self, (toy.Block,))

    def configure_optimizers(self):
        if getattr(self.recipe, "optimizers", 2) == 0:
            return None
        if getattr(self.recipe, "optimizers", 2) == 1:
            return self.make_optimizer(self.parameters())
        make_first = getattr(self.recipe, "critics_optimizer", self.make_optimizer)
        optimizers = [make_first(self.critic.parameters()), self.make_optimizer(self.generator.parameters())]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]

    def fake(self, x):
        if self.is_noisy:
            return self.generator(torch.randn_like(x))
        return self.generator(x.flip(-1))

    def critics_loss(self, x, fake):
        return (self.critic(x).tanh() - 1).square().mean() + self.critic(fake).tanh().square().mean()

    def generators_loss(self, fake):
        return (self.critic(fake).tanh() - 1).square().mean()

    def on_train_batch_start(self, batch, index):
        self.fault.now = index

    def training_step(self, x, index):
        self.turns += 1
        return self.recipe(self, x, index)

    def on_train_end(self):
        self.weights = engines.full_weights(self.trainer.strategy.model)


def toggling(gan, x, index):
    """As in Lightning's tutorial."""
    for_critic, for_generator = gan.optimizers()
    gan.toggle_optimizer(for_critic)
    critics_loss = gan.critics_loss(x, gan.fake(x).detach())
    gan.log("critic", critics_loss, on_epoch=True, sync_dist=True)
    gan.manual_backward(critics_loss)
    for_critic.step()
    for_critic.zero_grad()
    gan.untoggle_optimizer(for_critic)

    gan.toggle_optimizer(for_generator)
    loss = gan.generators_loss(gan.fake(x))
    gan.log("generator", loss, prog_bar=True)
    gan.manual_backward(loss)
    for_generator.step()
    for_generator.zero_grad()
    gan.untoggle_optimizer(for_generator)


def clearing_first(gan, x, index, set_to_none=True, use_pl_optimizer=True):
    """As in DCGAN: one fake serves both, and each batch finds the last one's gradients."""
    for_critic, for_generator = gan.optimizers(use_pl_optimizer)
    fake = gan.fake(x)
    for_critic.zero_grad(set_to_none)
    gan.manual_backward(gan.critics_loss(x, fake.detach()))
    for_critic.step()
    loss = gan.generators_loss(fake)
    for_generator.zero_grad(set_to_none)
    gan.manual_backward(loss)
    for_generator.step()
    return {"loss": loss, "index": index}


def zeroing_first(gan, x, index):
    return clearing_first(gan, x, index, set_to_none=False)


def with_bare_optimizers(gan, x, index):
    return clearing_first(gan, x, index, use_pl_optimizer=False)


def with_a_penalty(gan, x, index):
    """WGAN-GP, with two steps of the critic, clipping, schedulers, and a generator that takes turns."""
    for_critic, for_generator = gan.optimizers()
    if index:
        gan.lr_schedulers()[0].step()
    for _ in range(2):
        with for_critic.toggle_model():
            mixed = torch.lerp(x, gan.fake(x).detach(), 0.3).requires_grad_()
            (slope,) = torch.autograd.grad(gan.critic(mixed).sum(), mixed, create_graph=True)
            loss = gan.critics_loss(x, mixed.detach()) + 0.1 * (slope.norm(dim=1) - 1).square().mean()
            for_critic.zero_grad()
            gan.manual_backward(loss)
            gan.clip_gradients(for_critic, 0.5, "norm")
            for_critic.step()
    if gan.turns % 2:
        for_generator.zero_grad()
        gan.manual_backward(gan.generators_loss(gan.fake(x)))
        for_generator.step()
        gan.lr_schedulers()[1].step()
    return loss


def with_closures(gan, x, index):
    for_critic, for_generator = gan.optimizers()

    def closure(optimizer, compute):
        optimizer.zero_grad()
        loss = compute()
        gan.manual_backward(loss)
        return loss

    fake = gan.fake(x).detach()
    for_critic.step(closure=lambda: closure(for_critic, lambda: gan.critics_loss(x, fake)))
    for_generator.step(closure=lambda: closure(for_generator, lambda: gan.generators_loss(gan.fake(x))))


def with_lbfgs(gan, x, index):
    with_closures(gan, x, index)


with_lbfgs.critics_optimizer = lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=2)


def retaining(gan, x, index):
    """Both gradients come from one graph, before either optimizer steps."""
    optimizers = gan.optimizers()
    loss = gan.critics_loss(x, gan.fake(x))
    gan.manual_backward(loss, retain_graph=True)
    gan.manual_backward(loss.square())
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def accumulating(gan, x, index, blocks_sync=False):
    """Each batch trains another network, and both step after three."""
    is_last = index % 3 == 2
    blocking = contextlib.nullcontext()
    if blocks_sync and not is_last:
        blocking = gan.trainer.strategy.block_backward_sync()
    with blocking:
        if index % 3 == 0:
            gan.manual_backward(gan.generators_loss(gan.fake(x)))
        else:
            gan.manual_backward(gan.critics_loss(x, gan.fake(x).detach()))
    if is_last:
        for optimizer in gan.optimizers():
            optimizer.step()
            optimizer.zero_grad()


def accumulating_for_both(gan, x, index):
    gan.manual_backward(gan.critics_loss(x, gan.fake(x)))
    if index % 2 == 0:
        for optimizer in gan.optimizers():
            optimizer.step()
            optimizer.zero_grad()


def accumulating_without_sync(gan, x, index):
    accumulating(gan, x, index, blocks_sync=True)


def by_a_logged_value(gan, x, index):
    """The rate follows a value that the ranks have just averaged."""
    gan.log("scale", x.abs().mean(), sync_dist=True)
    gan.optimizers()[0].param_groups[0]["lr"] = float(gan.trainer.callback_metrics["scale"]) / 20
    toggling(gan, x, index)


def with_idle_batches(gan, x, index):
    if index % 2:
        return gan.critics_loss(x, x)
    return toggling(gan, x, index)


def by_hand(gan, x, index):
    gan.zero_grad()
    gan.manual_backward(gan.critics_loss(x, gan.fake(x)))
    for parameter in gan.parameters():
        if parameter.grad is not None:
            parameter.data -= 0.05 * parameter.grad


by_hand.optimizers = 0


def with_one_optimizer(gan, x, index):
    """DeepSpeed takes no more."""
    optimizer = gan.optimizers()
    loss = gan.critics_loss(x, gan.fake(x))
    optimizer.zero_grad()
    gan.manual_backward(loss)
    optimizer.step()
    return loss


with_one_optimizer.optimizers = 1


def in_two_passes(gan, x, index):
    """Each pass uses all parameters, so DDP needs no `find_unused_parameters`."""
    for half in x.chunk(2):
        gan.manual_backward(gan.critics_loss(half, gan.fake(half)))
    gan.optimizers().step()
    gan.optimizers().zero_grad()


in_two_passes.optimizers = 1


class Recorder(lightning.Callback):
    """Notes what a user's callback is shown."""

    def __init__(self):
        self.hooks = []
        self.ends = []

    def on_before_backward(self, trainer, module, loss):
        self.hooks.append(("backward", trainer.global_step, loss.detach().cpu()))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.hooks.append(("step", trainer.global_step, torch.tensor(0.0)))

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        shown = {**outputs, **trainer.callback_metrics, "global_step": trainer.global_step}
        self.ends.append({name: float(value) for name, value in shown.items()})

    def on_train_epoch_end(self, trainer, module):
        progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        shown = {**trainer.callback_metrics, **progress.state_dict()["total"]}
        self.ends.append({name: float(value) for name, value in shown.items()})


def strategy(engine, **options):
    if engine == "ddp":
        options = {"find_unused_parameters": True} | options
    if engine == "fsdp1" and devices.IS_SIMULATED:
        return FSDPStrategy(**options)
    if engine == "fsdp1":
        return FSDPOnCPU(**options)
    if isinstance(engine, str):
        return lightning_runs.strategy(engine, **options)
    return engine


def fit(gan, engine="single", callbacks=(), data=None, engine_options=None, ckpt_path=None, **options):
    """Returns all that the run has left, and all that it has shown on its way."""
    recorder = Recorder()
    chosen = strategy(engine, **engine_options or {})
    trainer = lightning_runs.trainer(chosen, [*callbacks, recorder], **options)
    if data is None:
        data = toy.loader(STEPS)
    torch.manual_seed(rank())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(gan, data, ckpt_path=ckpt_path)
    buffers = {name: buffer.cpu() for name, buffer in gan.named_buffers()}
    return {
        "weights": gan.weights,
        "state": [buffers, devices.random_states(), gan.turns],
        "ends": recorder.ends,
        "hooks": recorder.hooks,
        "warnings": {str(each.message) for each in caught},
    }


def assert_equal(found, expected, parts=("weights", "state", "ends")):
    """Bit for bit."""
    for part in parts:
        torch.testing.assert_close(found[part], expected[part], atol=0, rtol=0)
