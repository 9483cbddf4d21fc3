import pytest
import torch
from composer import Callback, Evaluator
from composer.utils import dist

from keepstep_composer import HangReport, KeepStep
from support import composer_runs, ranks, toy

COUNTS, NO_LOSS = (0, 4, 3), {(0, 1), (1, 1), (1, 2)}


class Choosy(composer_runs.Model):
    def loss(self, outputs, x):
        return (
            None
            if (self.fault.now, ranks.rank()) in NO_LOSS
            else {"total": toy.error(outputs, x), "size": x.mean()}
        )


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
def test_ranks_with_no_loss_and_different_numbers_of_batches(engine):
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


@pytest.mark.parametrize(
    ("deed", "expected"),
    [(dist.barrier, "Ranks disagree at step 1"), (lambda: 1 / 0, "rank 1 raised ZeroDivisionError")],
)
@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
def test_a_barrier_or_an_exception_on_one_rank(engine, deed, expected):
    class Misbehaving(Callback):
        def batch_end(self, state, logger):
            if ranks.rank() == 1:
                deed()

    errors = ranks.errors(lambda: composer_runs.trainer(engine, [HangReport(), Misbehaving()]).fit())
    assert all(expected in error and "test_uneven_data_and_hangs.py:" in error for error in errors), errors
