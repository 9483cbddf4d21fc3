"""What to try after a rank has run out of memory, and in which order.

Each remedy has a file or a folder, and owns some fields of the `Plan`. The `ladder` holds them in order,
and keeps the plans from one batch to the next. `batch_remedies` serves the retry loop for one batch.
"""

from keepstep._remedies.batch_remedies import BatchRemedies
from keepstep._remedies.ladder import Ladder
from keepstep._remedies.options import RemedyOptions
from keepstep._remedies.shortages import Shortages

__all__ = ["BatchRemedies", "Ladder", "RemedyOptions", "Shortages"]
