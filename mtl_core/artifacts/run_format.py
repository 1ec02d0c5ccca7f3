"""The format version of a run, which covers its tags and all of its files."""

from mtl_core.runtime.format_version import check_format_version
from mtl_core.tracking.runs import Run

FORMAT_VERSION = 3  # 3 added the fingerprints, and made the path column of splits.csv optional.
FORMAT_TAG = "mtl.format"


def get_run_format(run: Run) -> int:
    """Return the run's format version, and reject a newer one.

    It is 0 for a run that mtl-core didn't create, or that was stopped before it stored its plan.
    """
    version = int(run.tags.get(FORMAT_TAG, 0))
    check_format_version(f"Run {run.id}", version, FORMAT_VERSION)
    return version
