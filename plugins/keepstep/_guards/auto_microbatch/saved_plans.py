"""The plans for training and evaluation, in the form that a checkpoint keeps them."""

from collections.abc import Mapping
from typing import NamedTuple

from keepstep._remedies import Ladder
from keepstep._report import say
from keepstep._step import Plan


class SavedPlans(NamedTuple):
    """The names of the fields are the stored keys. Each is 0 where its remedy is not in use."""

    # The microbatch sizes, and the sizes of the batches that they were found for.
    train: int = 0
    eval: int = 0
    train_batch: int = 0
    eval_batch: int = 0
    # The rest are of training alone.
    recompute: int = 0
    head: int = 0
    offload: int = 0
    inexact: int = 0
    # The healthy batches before the plan is relaxed.
    wait: int = 0
    # Whether the latest failure has come from an allocator, and not from a test.
    real: int = 0

    @classmethod
    def of(cls, ladder: Ladder) -> "SavedPlans":
        training = ladder.plans["train"]
        evaluation = ladder.plans["eval"]
        saved = cls(
            recompute=training.recomputed_blocks,
            head=training.head_chunks,
            offload=int(training.offloads_activations),
        )
        if training.microbatch_size:
            saved = saved._replace(train=training.microbatch_size, train_batch=training.batch_size)
        if any(saved):
            saved = saved._replace(wait=ladder.paces["train"].wait)
        if evaluation.microbatch_size:
            saved = saved._replace(eval=evaluation.microbatch_size, eval_batch=evaluation.batch_size)
        if any(saved) and ladder.is_shortage_real:
            saved = saved._replace(real=1)
        return saved._replace(inexact=int(training.is_inexact))

    def write(self) -> dict[str, int | None]:
        """The two sizes are always stored, as None if there is no limit. Other zeros are left out."""
        stored: dict[str, int | None] = {"train": None, "eval": None}
        for key, value in self._asdict().items():
            if value:
                stored[key] = value
        return stored

    @classmethod
    def read(cls, stored: Mapping[str, int | None]) -> "SavedPlans":
        return cls(*(stored.get(key) or 0 for key in cls._fields))

    def restore(self, ladder: Ladder) -> None:
        """Has the ladder go on with these plans, and tells the user."""
        ladder.plans["train"] = ladder.plans["train"]._replace(
            recomputed_blocks=self.recompute,
            head_chunks=self.head,
            offloads_activations=bool(self.offload),
            is_inexact=bool(self.inexact),
        )
        _restore_size(ladder, "train", self.train, self.train_batch)
        _restore_size(ladder, "eval", self.eval, self.eval_batch)
        ladder.is_shortage_real = bool(self.real)
        if self.wait and not (ladder.options and ladder.options.grow_after):
            ladder.paces["train"].wait = self.wait
        if self.recompute:
            say(f"AutoMicrobatch: resuming with {self.recompute} blocks recomputed.")
        if self.head:
            say(f"AutoMicrobatch: resuming with the logits in {self.head} chunks.")
        if self.offload:
            say("AutoMicrobatch: resuming with the saved activations on the host.")


def _restore_size(ladder: Ladder, label: str, size: int, batch_size: int) -> None:
    if not size:
        return
    plan: Plan = ladder.plans[label]
    ladder.plans[label] = plan._replace(microbatch_size=size, batch_size=batch_size)
    ladder.splitting.has_changed_size = True
    say(f"AutoMicrobatch: resuming at a microbatch size of {size} for {label}.")
