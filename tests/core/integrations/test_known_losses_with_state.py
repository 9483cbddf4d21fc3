"""A known loss is split only if the state that the step keeps beside it ends as for the whole batch."""

import math
import time
from collections import Counter, deque
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import keepstep
from keepstep.loop import Guarded
from keepstep_lightning import KeepStep
from support import architectures, lightning_runs, toy
from support.outside_state import Meter, allocate_too_much


def train(update, has_limit=True, on_gradient=None, **options):
    """With no limit, keepstep is left out."""
    torch.manual_seed(0)
    model = architectures.build("SEQUENCE_CLASSIFICATION", "llama")
    optimizer = toy.sgd(model.parameters())
    if on_gradient:
        model.score.weight.register_hook(on_gradient)
    whole = architectures.batch("SEQUENCE_CLASSIFICATION")

    def compute(batch):
        loss = model(**batch).loss
        update(loss.item(), batch["input_ids"])
        if has_limit and torch.is_grad_enabled() and len(batch["input_ids"]) > 3:
            allocate_too_much()
        return loss

    guard = Guarded(model, optimizer, auto_microbatch=options or True) if has_limit else nullcontext()
    with guard as guarded:
        for step in range(3):
            batch = {name: each.roll(step, 0) for name, each in whole.items()}
            if has_limit:
                guarded.backward(compute, batch)
                guarded.step()
            else:
                compute(batch).backward()
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


def meter_of_rows():
    meter = Meter()
    return lambda loss, tokens: meter.update(loss, len(tokens)), lambda: vars(meter)


def meter_of_batches():
    meter = Meter()
    return lambda loss, _: meter.update(loss, 1), lambda: vars(meter)


def meters_in_a_dict():
    meters = {"loss": Meter(), "time": Meter()}

    def update(loss, tokens):
        meters["loss"].update(loss, len(tokens))
        meters["time"].update(time.perf_counter(), 1)

    return update, lambda: vars(meters["loss"])


def counts_of_tokens():
    counts = Counter()
    return lambda _, tokens: counts.update(tokens[:, 1].tolist()), lambda: dict(counts)


def counts_of_tokens_and_calls():
    counts = Counter()
    return lambda _, tokens: counts.update(["calls", *tokens[:, 1].tolist()]), lambda: dict(counts)


def histogram():
    counts = np.zeros(16)
    return lambda _, tokens: np.add.at(counts, tokens.flatten().numpy() % 16, 1), counts.tolist


def large_table_of_samples():
    table = np.zeros(2**18)
    return lambda _, tokens: table.put(tokens.sum(1).numpy(), tokens[:, 1].numpy()), table.sum


def running_average():
    notes = {"average": 0.0}
    return lambda loss, _: notes.update(average=0.9 * notes["average"] + 0.1 * loss), lambda: notes


@pytest.mark.parametrize(
    "kind",
    [
        meter_of_rows,
        meter_of_batches,
        meters_in_a_dict,
        counts_of_tokens,
        counts_of_tokens_and_calls,
        histogram,
        large_table_of_samples,
        running_average,
    ],
)
def test_it_ends_as_for_the_whole_batch(kind):
    update, read = kind()
    weights = train(update)
    update, read_expected = kind()
    torch.testing.assert_close(weights, train(update, has_limit=False))
    assert read() == pytest.approx(read_expected(), rel=1e-5)


def test_notes_of_sizes_see_each_part():
    sizes = deque()
    train(lambda _, tokens: sizes.append(len(tokens)))
    assert list(sizes) == [3] * 6


def in_a_deque():
    recent = deque(maxlen=10)
    return lambda loss, _: recent.append(loss)


def in_an_array():
    recent = np.zeros(10)
    return lambda loss, _: np.copyto(recent, np.append(recent[1:], loss))


def in_a_large_array():
    recent = np.ones(2**18)
    return lambda loss, _: recent.put(0, loss)


def best_so_far():
    recent = {"best": 10.0, "square": 0.0}
    return lambda loss, _: recent.update(best=min(recent["best"], loss), square=recent["square"] + loss**4)


def in_a_list_of_meters():
    recent = [Meter()]
    return lambda loss, _: recent[0].update(loss, 1)


@pytest.mark.parametrize(
    "kind",
    [in_a_deque, in_an_array, in_a_large_array, best_so_far, in_a_list_of_meters],
)
def test_state_that_depends_on_the_cut_needs_a_declaration(kind):
    told = "(?s)the step changes recent.*once for each part.*A split may be enough"
    with pytest.raises(keepstep.OutOfMemoryError, match=told):
        train(kind())
    with pytest.warns(UserWarning, match="only its parts' values of: recent"):
        found = train(kind(), weight="tokens")
    torch.testing.assert_close(found, train(kind(), has_limit=False))


def test_state_that_only_a_later_batch_changes_is_checked_then():
    def run(has_limit):
        notes = {"batches": 0}
        late = Meter()

        def update(loss, _):
            notes["batches"] += 1
            if notes["batches"] > 1:
                late.update(loss, 1)

        train(update, has_limit)
        return vars(late)

    assert run(True) == pytest.approx(run(False), rel=1e-5)


def test_what_a_hook_keeps_of_the_gradients_needs_a_declaration():
    importance = torch.zeros(())

    def note(gradient):
        importance.add_(gradient.abs().sum())

    with pytest.raises(keepstep.OutOfMemoryError, match=r"(?s)changes importance.*A split may be enough"):
        train(lambda *_: None, on_gradient=note)


def test_a_time_that_a_hook_takes_needs_none():
    timer = {"started": 0.0}
    found = train(lambda *_: None, on_gradient=lambda _: timer.update(started=time.perf_counter()))
    torch.testing.assert_close(found, train(lambda *_: None, has_limit=False))


def test_a_list_of_gradient_norms_needs_a_declaration():
    norms = []
    with pytest.raises(keepstep.OutOfMemoryError, match=r"(?s)changes norms.*A split may be enough"):
        train(lambda *_: None, on_gradient=lambda gradient: norms.append(gradient.norm().item()))


def test_a_list_of_times_needs_none():
    times = []
    found = train(lambda *_: None, on_gradient=lambda _: times.append(time.perf_counter()))
    torch.testing.assert_close(found, train(lambda *_: None, has_limit=False))


def test_a_list_whose_items_follow_no_rule_needs_a_declaration():
    recent = []
    with pytest.raises(keepstep.OutOfMemoryError, match=r"(?s)changes recent.*A split may be enough"):
        train(lambda loss, _: recent.append(math.sin(100 * loss)))


class Reporting(lightning_runs.Module):
    def __init__(self, report, has_scheduler):
        super().__init__()
        self.net = architectures.build("SEQUENCE_CLASSIFICATION", "llama")
        self.history = []
        self.report = report
        self.has_scheduler = has_scheduler

    def training_step(self, batch):
        loss = self.net(**batch).loss
        self.report(self, (100 * loss.detach()).sin())
        if torch.is_grad_enabled() and len(batch["input_ids"]) > 3:
            allocate_too_much()
        return loss

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if not self.has_scheduler:
            return optimizer
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score"}}


def append_score(module, score):
    module.history.append(score)


def log_score(module, score):
    module.log("score", score)


def fit(report, has_scheduler=False):
    loader = DataLoader([architectures.batch("SEQUENCE_CLASSIFICATION")] * 2, None)
    lightning_runs.trainer("single", [KeepStep()]).fit(Reporting(report, has_scheduler), loader)


@pytest.mark.parametrize(
    ("report", "has_scheduler", "name"), [(append_score, False, "history"), (log_score, True, "'score'")]
)
def test_a_modules_value_with_no_rule_needs_a_declaration_if_it_may_steer(report, has_scheduler, name):
    with pytest.raises(keepstep.OutOfMemoryError, match=f"(?s){name}, and would.*A split may be enough"):
        fit(report, has_scheduler)


def test_one_that_is_only_logged_needs_none():
    with pytest.warns(UserWarning, match="only its parts' values of: the logged 'score'"):
        fit(log_score)
