"""Splitting batches as users have them, and putting outputs together again."""

import collections
import dataclasses

import pytest
import torch
from torch import nn

import keepstep
from keepstep._remedies.splitting.cutting import RowCutter
from keepstep._remedies.splitting.rows import Rows
from keepstep._step.merging import PassValue, merged
from keepstep.loop import Guarded

X = torch.arange(12.0).view(4, 3)
Y = torch.arange(4)
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    scale: float = 2.0


def batches(rows):
    x = X[rows]
    y = Y[rows]
    words = list("abcd")[rows]
    ragged = [torch.zeros(n + 1) for n in range(4)][rows]
    return [
        x,
        [x, y],
        Pair(x, y),
        Record(x),
        words,
        {"x": x, "words": words, "none": None, "task": "qa", "t": torch.tensor(0.5), "n": 3, "empty": []},
        collections.UserDict(x=x, numpy=y.numpy()),
        {"a": [x, y], "b": [x, y]},
        ([x, x], y),
        (tuple(ragged), tuple({"boxes": r, "labels": r.long()} for r in ragged)),
    ]


@pytest.mark.parametrize("index", range(len(batches(slice(4)))))
def test_a_part_is_the_batch_that_its_rows_would_make(index):
    batch = batches(slice(4))[index]
    cutter = RowCutter(batch, Rows(batch, {}))
    parts = [*cutter.pieces(3), cutter.other_pieces(2, 0)[1]]
    expected = [batches(rows)[index] for rows in (slice(2), slice(2, 4), slice(1, 4, 2))]
    assert [(type(part), repr(part)) for part, *_ in parts] == [(type(part), repr(part)) for part in expected]


@pytest.mark.parametrize(
    ("batch", "named"),
    [
        ({"x": X, "edges": torch.zeros(2, 9)}, r"batch\['x'\] has length 4, but batch\['edges'\] has 2"),
        ({"x": X, "graph": object()}, r"batch\['graph'\]: it is a object"),
        (Pair(X, [Y] * 4), r"batch.y: it may be 4 samples or 4 fields"),
        ({"views": [X, X]}, r"batch\['views'\] may mean 2 samples"),
        ({"n": 3}, "no field has a batch dimension"),
    ],
)
def test_an_unsafe_field_is_named(batch, named):
    with pytest.raises(keepstep.BatchError, match=named):
        Rows(batch, {})


def test_a_short_last_batch_is_read_as_the_others_were():
    def images(count):
        return tuple(torch.zeros(3, 5, 5) + n for n in range(count)), Y[:count]

    Rows(images(4), lists := {})
    assert repr(Rows(images(3), lists).take(range(2))) == repr(images(2))


def test_outputs_with_no_rule_are_merged_by_kind():
    def output(rows):
        x = X[rows]
        return {"mean": x.mean(), "rows": x, "hits": (x > 4).sum(), "n": len(x), "words": list("abcd")[rows]}

    whole = merged([PassValue(output(slice(3)), 0.75, 3), PassValue(output(slice(3, 4)), 0.25, 1)])
    assert repr(whole) == repr(output(slice(4)))


def gradient(loss, batch, limit=99, **options):
    """With passes of more than `limit` samples failing after they have computed their loss."""
    torch.manual_seed(0)
    model = nn.Embedding(5, 5)

    def limited(part):
        samples = len(part["ids"])
        value = loss(model, part)
        if samples > limit:
            raise torch.OutOfMemoryError
        return value

    with Guarded(model, auto_microbatch=options) as guarded:
        return guarded.backward(limited, batch), model.weight.grad


def tokens():
    ids = torch.arange(16).view(4, 4) % 5
    return {
        "ids": ids,
        "labels": ids.masked_fill(torch.arange(4) >= torch.tensor([[4], [2], [0], [3]]), -100),
    }


@pytest.mark.parametrize("shifted", [False, True])
def test_token_weights_give_the_unsplit_gradient_also_for_a_part_with_no_labels(shifted):
    def loss(model, batch):
        logits = model(batch["ids"])[:, : 4 - shifted]
        labels = batch.pop("labels")[:, int(shifted) :]
        each = nn.functional.cross_entropy(logits.mT, labels, reduction="none")
        return each.sum() / (labels != -100).sum()

    weight = keepstep.TokenCount(shifted=shifted)
    torch.testing.assert_close(gradient(loss, tokens(), 1, weight=weight), gradient(loss, tokens()))
    torch.testing.assert_close(gradient(loss, tokens(), 2, weight="tokens"), gradient(loss, tokens()))
    torch.testing.assert_close(gradient(loss, tokens(), 1, weight="tokens"), gradient(loss, tokens()))


def test_a_step_may_change_its_batch_in_place():
    def loss(model, batch):
        return model(batch["ids"].add_(1).remainder_(5)).square().mean()

    torch.testing.assert_close(gradient(loss, tokens(), 2, weight="samples"), gradient(loss, tokens()))


def test_split_takes_a_function_for_other_batches():
    def split(batch, size):
        return [batch | {"ids": ids} for ids in batch["ids"].split(size)]

    def loss(model, batch):
        return model(batch["ids"]).square().mean()

    batch = tokens() | {"labels": object()}
    torch.testing.assert_close(gradient(loss, batch, 1, split=split), gradient(loss, batch))
    with pytest.raises(keepstep.OutOfMemoryError, match=r"(?s)Out of memory.*batch\['labels'\]"):
        gradient(loss, batch, 1)


def test_grow_after_sets_the_wait():
    def sizes(**options):
        model = nn.Linear(3, 1)
        seen = []

        def loss(x):
            seen.extend([len(x)] * torch.is_grad_enabled())
            if len(seen) <= 2 and torch.is_grad_enabled():
                raise torch.OutOfMemoryError
            return model(x).mean()

        with Guarded(model, auto_microbatch={"weight": "samples"} | options) as guarded:
            for _ in range(3):
                model.zero_grad()
                guarded.backward(loss, X)
        return seen

    assert sizes() == [4, 4, 2, 2, 2, 2, 2, 2]
    assert sizes(grow_after=2) == [4, 4, 2, 2, 2, 2, 4]


@pytest.mark.parametrize(
    "options", [{"split": 3}, {"weight": keepstep.TokenCount}, {"weight": "token"}, {"grow_after": 0}]
)
def test_wrong_arguments(options):
    with pytest.raises(keepstep.ConfigurationError, match=next(iter(options))):
        Guarded(nn.Linear(1, 1), auto_microbatch=options)


def test_a_loss_that_does_its_backward_in_a_hook_counts_as_attached():
    model = nn.Linear(3, 1)

    def cached(x):
        def backward(gradient):
            with torch.enable_grad():
                model(x).mean().backward(gradient)

        loss = model(x).mean().detach().requires_grad_()
        loss.register_hook(backward)
        return loss / 2

    with Guarded(model) as guarded:
        guarded.backward(cached, X)
    assert model.bias.grad == 0.5
