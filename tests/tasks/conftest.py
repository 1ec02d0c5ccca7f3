import numpy as np
import pytest

from mtl_core.tasks import Targets


@pytest.fixture(scope="session")
def make_targets():
    """Convert a (rows, tasks) table of class indices, with -1 for a missing label, to each task's targets."""

    def convert(table):
        return [Targets(np.maximum(column, 0), column >= 0, ()) for column in np.asarray(table).T]

    return convert
