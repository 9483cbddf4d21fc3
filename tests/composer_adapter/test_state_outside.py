"""A callback and an algorithm are reached only through Composer's own code."""

from composer import Algorithm, Callback, Event

from keepstep_composer import KeepStep
from support import composer_runs, ranks
from support.outside_state import allocate_too_much


class Counting(Callback):
    def __init__(self):
        self.passes = 0

    def after_forward(self, state, logger):
        self.passes += 1


class Annealing(Algorithm):
    def __init__(self):
        self.temperature = 1.0
        self.has_failed = False

    def match(self, event, state):
        return event is Event.AFTER_LOSS

    def apply(self, event, state, logger):
        self.temperature /= 2
        if state.timestamp.batch == 2 and ranks.rank() == 1 and not self.has_failed:
            self.has_failed = True
            allocate_too_much()


def test_a_redo_changes_them_once():
    def case():
        counting = Counting()
        annealing = Annealing()
        options = {"algorithms": [annealing], "device_train_microbatch_size": 8}
        composer_runs.trainer("ddp", [KeepStep(), counting], steps=4, **options).fit()
        return counting.passes, annealing.temperature, annealing.has_failed

    assert ranks.run(case) == [(4, 1 / 16, False), (4, 1 / 16, True)]
