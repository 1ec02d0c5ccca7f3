import re
from dataclasses import replace

import numpy as np
import pytest

from mtl_core.data.dataset import Dataset
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Task
from mtl_core.reports.changed_predictions import find_changed_predictions
from mtl_core.reports.comparison import Comparison, render_comparison
from mtl_core.tasks.comparison import compare_outputs
from mtl_core.tasks.scoring import align_outputs, score_tasks


@pytest.fixture
def comparison(make_dataset) -> Comparison:
    """All targets are `x`. The second model fixes image 0, breaks 1, and changes its error on 2."""
    task = Task("a", ("x", "y", "z"))
    dataset: Dataset = make_dataset([task], [[0]] * 4, "test")
    first, second = (
        align_outputs(Decoder((task,)), np.eye(3)[predicted_classes], dataset.targets)
        for predicted_classes in ([1, 0, 1, 0], [0, 2, 2, 0])
    )
    return Comparison(
        models=["models:/a/1", "models:/a/2"],
        pairing=compare_outputs(first, second, dataset.groups, ()),
        scores=[score_tasks(first, dataset.groups), score_tasks(second, dataset.groups)],
        changes=find_changed_predictions(first, second, dataset.images, {"a": dataset.cells[0]}),
        notes=["a note"],
        images_by_path={image.name: image for image in dataset.images},
        intensity=dataset.intensity,
    )


def test_changes_identify_better_model_and_list_ties_last(comparison: Comparison):
    changes = [(change.first, change.second, change.better) for change in comparison.changes]
    assert changes == [("y", "x", "second"), ("x", "z", "first"), ("y", "z", None)]


def test_comparison_shows_regressions_then_improvements_then_ties(comparison: Comparison):
    html = render_comparison(comparison)
    assert re.findall(r'alt="[^"]*image(\d)\.png"', html) == ["1", "0", "2"]
    assert all(text in html for text in ("models:/a/1", "models:/a/2", "a note"))


def test_comparison_without_images_has_no_file_names(comparison: Comparison):
    html = render_comparison(replace(comparison, images_by_path={}))
    assert "<img" not in html
    assert ".png" not in html
