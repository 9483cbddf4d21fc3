"""The arithmetic by which a run goes on at the next sample with another batch."""

import pytest
from torch.utils.data import DataLoader

from keepstep import CheckpointError
from keepstep._data.sample_order import SampleOrder
from keepstep._data.sample_position import Batching, ResumedRun, SamplePosition, SavedRun, Schedule

SAMPLES = 40


def saved_after(steps, size):
    """A run of one process in its first epoch."""
    position = SamplePosition()
    position.begin_epoch(0, 0, Batching(size, size, 1), skipped=0)
    epoch = steps * size / SAMPLES
    return SavedRun("checkpoint", steps, epoch, size, 1, position.state(steps, epoch))


def resumed(loader, epochs=2):
    size = loader.batch_sampler.batch_size
    return ResumedRun(
        find_order=lambda: SampleOrder(loader.batch_sampler, "sampler"),
        length=len(loader),
        count_samples=lambda: SAMPLES,
        batching=Batching(size, size, 1),
        ranks=1,
        splits_batches=False,
        drops_last=False,
        ignores_place=False,
        epochs=epochs,
    )


def loader_of(size):
    return DataLoader(range(SAMPLES), size)


def test_the_stored_position_keeps_its_format():
    expected = {"step": 3, "epoch": 0, "samples": 12, "per_rank": 4, "batch": 4, "accumulation": 1}
    assert saved_after(3, 4).position == expected | {"is_shifted": 0}


def test_the_same_batch_changes_nothing():
    position = SamplePosition()
    assert position.resume(saved_after(3, 4), resumed(loader_of(4)), Schedule(2, 10, 20)) == (2, 10, 20)
    assert position.first_batch() is None


@pytest.mark.parametrize("is_stored", [True, False])
def test_another_batch_goes_on_at_the_next_sample_and_ends_with_the_last(is_stored):
    saved = saved_after(3, 4)
    if not is_stored:
        saved = saved._replace(position=None)
    loader = loader_of(8)
    position = SamplePosition()
    # After 3 steps, 28 samples take 4 more, and the second epoch takes 5.
    assert position.resume(saved, resumed(loader), Schedule(2, 5, 10)).max_steps == 12
    epoch, done = position.first_batch()
    position.begin_epoch(saved.step, epoch, Batching(8, 8, 1), done)
    with position.skipping_samples():
        assert [int(row) for batch in loader for row in batch] == list(range(12, SAMPLES))


def test_a_run_that_is_counted_in_steps_gets_enough_epochs():
    run = resumed(loader_of(8), epochs=None)
    assert SamplePosition().resume(saved_after(3, 4), run, Schedule(4, 5, 20)) == (4, 5, 20)
    assert SamplePosition().resume(saved_after(1, 20), run, Schedule(4, 5, 20)) == (5, 5, 20)


def test_an_order_that_may_depend_on_the_batch_is_refused():
    run = resumed(loader_of(8))._replace(find_order=lambda: None)
    with pytest.raises(CheckpointError, match="saved in the middle of an epoch"):
        SamplePosition().resume(saved_after(3, 4), run, Schedule(2, 5, 10))
