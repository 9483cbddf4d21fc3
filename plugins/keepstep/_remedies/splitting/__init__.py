"""The remedy of splitting: runs a batch in parts, if its loss is declared or is a stock one.

A *part* is one of the microbatches into which keepstep cuts what would have been one pass.

    remedy, sizes           Choose the size of a part after a failure.
    planning                Turns a batch into microbatches, with `cutting`, `rows` and `counts`.
    declarations            What says how a loss weights its rows. `stock_loss` and `tokens` observe that.
    checks                  When a split is checked. `history` holds what the checks have found.
    training_check          The two checks. Each returns the rules for joining the parts, or one of the
    evaluation_check        `obstacles`.
    comparing               Probes several cuts for both checks, with `agreement`, `outside` and `ratios`.
    watch, joining          Hooks around the real passes of the parts.
"""

from keepstep._remedies.splitting.remedy import InexactSplitting, Splitting

__all__ = ["InexactSplitting", "Splitting"]
