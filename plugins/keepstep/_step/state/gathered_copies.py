"""The weights that an engine still has gathered as a batch begins, which a redo would gather anew."""

from keepstep._engines import Engine


class GatheredCopies:
    """With several optimizers they may differ from their parameters, and no redo could bring them back."""

    def __init__(self, engine: Engine, have_old_values: bool = False) -> None:
        self._engine = engine
        self._requires_grad = engine.copies_requiring_grad()
        self._differ = have_old_values
        self.look()

    def look(self) -> None:
        """Notices a parameter that has been frozen or thawed since it was gathered."""
        for parameter, requires_grad in self._requires_grad.items():
            if parameter.requires_grad != requires_grad:
                self._differ = True

    def problem(self) -> str:
        if not self._differ:
            return ""
        return (
            f"{self._engine.name} was computing with weights that it had gathered before the last optimizer "
            "step or toggle, which a redo would not. It keeps them after a forward pass that no backward "
            "follows. Under FSDP2, use fully_shard(network, reshard_after_forward=True)."
        )
