"""What saliency maps require of every task type: a support function, and its direction of steepest ascent."""

import numpy as np
import pytest

from mtl_core.inference.postprocessing import get_postprocessor
from mtl_core.inference.task import Task
from mtl_core.tasks import TASK_TYPE_NAMES, get_evidence

TASK_BY_TYPE = {
    "label": Task("label", ("a", "b", "c")),
    "set": Task("set", ("a", "b", "c"), "set", (-1.0, -1.0, -1.0)),
    "number": Task("number", (), "number", (0, 0, 0, 1, -9, 9)),
}


@pytest.mark.parametrize("type_name", TASK_TYPE_NAMES)
def test_support_decreases_fastest_opposite_to_direction(type_name):
    task, rng = TASK_BY_TYPE[type_name], np.random.default_rng(0)
    for reference in rng.normal(size=(20, get_postprocessor(task).get_output_width(task))):
        direction = get_evidence(task).compute_direction(task, {}, reference)
        steps = np.vstack([direction, rng.normal(size=(20, len(reference)))])
        steps *= 1e-4 / np.linalg.norm(steps, axis=1, keepdims=True)
        outputs = np.vstack([reference, reference - steps])
        unperturbed, after_descent, *after_random_steps = get_evidence(task).compute_support(
            task, {}, reference, outputs
        )
        assert after_descent < unperturbed
        assert after_descent <= min(after_random_steps) + 1e-8


def test_support_and_direction_are_finite_for_class_excluded_by_hierarchy():
    task, reference = Task("only", ("a", "b")), np.array([0, -np.inf])
    assert np.isfinite(get_evidence(task).compute_support(task, {}, reference, reference[None])).all()
    assert np.isfinite(get_evidence(task).compute_direction(task, {}, reference)).all()
