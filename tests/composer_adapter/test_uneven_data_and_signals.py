import signal
from pathlib import Path

import pytest
import torch
from composer import Callback, Evaluator

from keepstep_composer import KeepStep
from support import composer_runs, ranks, toy

COUNTS = (0, 4, 3)
NO_LOSS = {(0, 1), (1, 1), (1, 2)}


class Choosy(composer_runs.Model):
    def loss(self, outputs, x):
        return (
            None
            if (self.fault.now, ranks.rank()) in NO_LOSS
            else {"total": toy.error(outputs, x), "size": x.mean()}
        )


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.in_ci(engine=["fsdp2"])
def test_time_counts_only_the_batches_that_each_rank_has(engine):
    def case():
        loader = composer_runs.local_loader(
            torch.cat([toy.batch(s) for s in range(4)])[: COUNTS[ranks.rank()] * toy.BATCH]
        )
        options = {
            "train_dataloader": loader,
            "eval_dataloader": Evaluator(label="val", dataloader=loader),
            "max_duration": "1ep",
        }
        trainer = composer_runs.trainer(engine, [KeepStep()], Choosy(toy.Fault("backward", 2)), **options)
        lengths = []  # what schedules in epochs are worked out from
        trainer.state.optimizers[0].register_step_pre_hook(
            lambda *_: lengths.append(int(trainer.state.dataloader_len))
        )
        trainer.fit()
        state = trainer.state
        assert lengths == [4] * 4
        assert (
            int(state.timestamp.batch),
            int(state.timestamp.sample),
            int(state.eval_timestamp.sample),
        ) == (4, 56, 56)
        return composer_runs.weights(trainer)

    steps = [
        [toy.batch(s, r) for r, count in enumerate(COUNTS) if s < count and (s, r) not in NO_LOSS]
        for s in range(4)
    ]
    toy.assert_same(ranks.run(case, 3), toy.uneven_reference(steps), "net.")


def test_sigterm_on_one_rank_stops_all_after_the_same_batch_and_its_checkpoint():
    class Preempting(Callback):
        def before_backward(self, state, logger):
            if (int(state.timestamp.batch), ranks.rank()) == (2, 1):
                signal.raise_signal(signal.SIGTERM)

    def case():
        trainer = composer_runs.trainer(
            "ddp", [Preempting(), KeepStep()], save_folder="saved", save_interval="1ba"
        )
        with pytest.raises(SystemExit, match="143"):
            trainer.fit()
        return composer_runs.weights(trainer)

    toy.assert_same(ranks.run(case), composer_runs.reference(3))
    assert Path("saved/ep0-ba3-rank0.pt").exists()
