"""Whatever a step does with its logits, they and their gradients are right when the head is cut."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional

from keepstep._remedies.head.deferred import Deferred
from keepstep.loop import Guarded
from support import plans

WORDS = 64


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(WORDS, 8), nn.Tanh(), nn.Linear(8, WORDS))


def batch():
    ids, labels = torch.randint(WORDS, (2, 3, 11), generator=torch.Generator().manual_seed(0))
    return ids, labels.masked_fill(labels % 4 == 0, -100)


def entropy(logits, labels, **options):
    return functional.cross_entropy(logits.reshape(-1, WORDS), labels.flatten(), **options)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: 2 * gradient)


def hooked_afterwards(logits, labels):
    loss = entropy(logits, labels)
    logits.register_hook(lambda gradient: gradient / gradient.norm())
    return loss


def written_to(logits, labels):
    earlier = logits * 1
    logits[..., :5] = -3
    logits[0].mul_(2)
    return entropy(logits, labels) + entropy(earlier, labels)


def with_a_changing_bias(logits, labels):
    bias = torch.linspace(0, 1, WORDS)
    shifted = logits + bias
    bias.zero_()
    return entropy(shifted, labels)


def twice_backward(logits, labels):
    loss = entropy(logits, labels)
    loss.backward(retain_graph=True)
    return loss


NEVER_WHOLE = {
    "mean": entropy,
    "sum": lambda x, y: entropy(x.float(), y, reduction="sum") / 7,
    "each token": lambda x, y: entropy(x, y, reduction="none").square().mean(),
    "smoothed": lambda x, y: entropy(x, y, label_smoothing=0.1),
    "another mark": lambda x, y: entropy(x, y.clamp(min=0), ignore_index=0),
    "shifted": lambda x, y: entropy(x[:, :-1].contiguous(), y[:, 1:]),
    "one row": lambda x, y: entropy(x[1, 2:], y[1, 2:]),
    "time first": lambda x, y: entropy(x.transpose(0, 1), y.T),
    "scaled": lambda x, y: entropy(x * 3 / torch.tensor(2.0), y),
    "capped": lambda x, y: entropy(torch.tanh(x / 0.5) * 0.5, y),
    "biased": with_a_changing_bias,
    "two losses": lambda x, y: entropy(x, y) + 0.3 * entropy(x, y.flip(1)),
    "a function": lambda x, y: entropy(Doubling.apply(x), y),
    "accuracy": lambda x, y: entropy(x, y) * (x.detach().argmax(-1) != y).float().mean(),
    "detached": lambda x, y: entropy(x + 2 * x.detach(), y),
    "hooked afterwards": hooked_afterwards,
    "twice backward": twice_backward,
}
WHOLE = {
    "classes in the middle": lambda x, y: functional.cross_entropy(x.mT, y),
    "class weights": lambda x, y: entropy(x, y, weight=torch.arange(WORDS) + 1.0),
    "z-loss": lambda x, y: entropy(x, y) + x.logsumexp(-1).square().mean(),
    "fewer words": lambda x, y: x[..., :9].square().mean(),
    "masked": lambda x, y: entropy(x[y > 0], y[y > 0]),
    "written to": written_to,
    "listed": lambda x, y: entropy(x, y) * x[0, 0].tolist()[3],
}


def run(use, is_cut):
    model = build()
    kept = []

    def loss(rows):
        kept.append(model(rows[0]))
        return use(kept[-1], rows[1])

    with Guarded(model, torch.optim.SGD(model.parameters(), 1.0)) as guarded:
        plans.use(guarded, head_chunks=8 * is_cut)
        value = guarded.backward(loss, batch())
        gradients = [each.grad.clone() for each in model.parameters()]
        guarded.step()
    return (value, gradients), kept[-1]


@pytest.mark.parametrize("name", [*NEVER_WHOLE, *WHOLE])
def test_the_loss_the_gradients_and_the_logits(name):
    use = (NEVER_WHOLE | WHOLE)[name]
    (found, logits) = run(use, True)
    (expected, wanted) = run(use, False)
    torch.testing.assert_close(found, expected)
    assert isinstance(logits, Deferred) and logits.is_computed == (name in WHOLE)
    # The optimizer has changed the head by now.
    torch.testing.assert_close(logits.detach().numpy(), wanted.detach().numpy())


@pytest.mark.parametrize("name", ["mean", "smoothed", "scaled", "capped", "over no items"])
def test_a_batch_with_no_labels_has_torchs_gradient_of_zero(name):
    loss = NEVER_WHOLE.get(name, lambda x, y: entropy(x, y, reduction="sum") / torch.tensor(0))
    (value, gradients), _ = run(lambda x, y: loss(x, torch.full_like(y, -100)), True)
    assert value.isnan() and not any(each.any() for each in gradients)


def test_logits_that_are_kept_can_be_printed_copied_and_saved():
    logits, wanted = (run(entropy, is_cut)[1].detach() for is_cut in (True, False))
    torch.save(logits, file := io.BytesIO())
    file.seek(0)
    torch.testing.assert_close([copy.deepcopy(logits), torch.load(file)], [wanted, wanted])
    assert repr(logits) == repr(wanted)


def test_a_step_that_differentiates_twice_gets_its_logits_whole():
    def penalized(logits, labels):
        loss = entropy(logits, labels)
        (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
        return loss + 100 * gradient.square().sum()

    found, logits = run(penalized, True)
    torch.testing.assert_close(found, run(penalized, False)[0])
    assert not isinstance(logits, Deferred)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluation(mode):
    def compute(rows):
        logits = model(rows[0])
        seen.append(type(logits))
        return entropy(logits[:, 1:].float(), rows[1][:, 1:]), logits.argmax(-1), logits

    model = build()
    seen = []
    with Guarded(model) as guarded, mode():
        plans.use(guarded, "eval", head_chunks=8)
        found = guarded.evaluate(compute, batch())
        torch.testing.assert_close(found, compute(batch()))
    assert seen == [Deferred, torch.Tensor] and type(found[2]) is torch.Tensor
