"""Writes the error that ends a job to a file, in case the launcher loses the output."""

import time
from pathlib import Path

from keepstep._distributed import Failure
from keepstep._report import logger

# A report holds an error's text. `push_to_hub` leaves out a name that begins with an underscore.
_FOLDER = "_keepstep"


def write_report(cause: Failure, report_dir: str | None, directory: str, job: str) -> None:
    """Without a `report_dir`, the file goes into a folder of keepstep's own in the job's `directory`."""
    folder = Path(directory, _FOLDER)
    if report_dir:
        folder = Path(report_dir)
    path = folder / f"keepstep-{time.strftime('%Y%m%d-%H%M%S')}-{job[-6:]}.txt"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{cause.kind}: {cause.message}\n")
        logger.warning("keepstep: HangReport: the job stops. The reason is also in %s.", path)
    except OSError as error:
        logger.warning("keepstep: HangReport could not write %s: %s", path, error)
