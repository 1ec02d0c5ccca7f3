import io

import numpy as np
import pytest
from PIL import Image

from mtl_core.inference.task import Task
from mtl_core.reports.label_issues import DatasetLabelIssue, rank_label_issues, render_label_issues
from mtl_core.statistics.kernel_ridge import normalize_features

pytestmark = pytest.mark.filterwarnings("error")

TASKS = (Task("species", tuple("abcd")), Task("class", tuple("xy")))


@pytest.fixture
def clusters():
    """Features in four clusters, and the targets of `TASKS`, in which the species determines the class."""
    species = np.arange(200) % 4
    features = np.random.default_rng(0).normal(size=(200, 32)) + 5 * np.eye(4, 32)[species] + 100
    return features, np.column_stack([species, species // 2])


def test_mislabeled_images_rank_first_and_appear_once(make_dataset, clusters):
    features, targets = clusters
    targets[[4, 5, 6]] = [[1, 0], [3, 1], [2, 0]]  # wrong: only the child, both labels, only the parent
    targets[100:130, 1] = -1
    issues = rank_label_issues(normalize_features(features), make_dataset(TASKS, targets))
    assert {(issue.row, issue.task, issue.given, issue.predicted) for issue in issues[:3]} == {
        (4, "species", "b", "a"),
        (5, "species", "d", "b"),
        (6, "class", "x", "y"),
    }
    assert {issue.row: issue.suggested_cells for issue in issues} == {
        4: ("a", ""),
        5: ("b", "x"),
        6: ("", "y"),
    }
    assert len(issues) == 3


def test_mislabeled_duplicates_are_held_out_together(make_dataset, clusters):
    features, targets = clusters
    features[:12], targets[:12] = features[0], [1, 0]
    issues = rank_label_issues(
        normalize_features(features), make_dataset(TASKS, targets, groups=np.arange(200).clip(11))
    )
    assert {issue.row for issue in issues[:12]} == set(range(12))


def test_class_with_one_example_is_not_flagged(make_dataset, clusters):
    features, targets = clusters
    targets[0, 0] = 4
    dataset = make_dataset((Task("species", tuple("abcde")), TASKS[1]), targets)
    assert 0 not in [issue.row for issue in rank_label_issues(normalize_features(features), dataset)]


@pytest.mark.parametrize("targets", [[[0, 0]], [[0, -1]] * 9, [[-1, -1]] * 2])
def test_degenerate_dataset_has_no_issues(make_dataset, targets):
    assert rank_label_issues(np.zeros((len(targets), 4), np.float32), make_dataset(TASKS, targets)) == []


@pytest.mark.parametrize(("rows", "has_thumbnail"), [([0, 1, 2, 3], True), ([3], False), ([], False)])
def test_contact_sheet_shows_thumbnails_of_readable_images(make_dataset, rows, has_thumbnail):
    issues = [DatasetLabelIssue(row, "種", "$x", "b" * 300, 0.9) for row in rows]
    png = render_label_issues(issues, make_dataset(TASKS, [[0, 0]] * 4))
    is_red = (np.array(Image.open(io.BytesIO(png))) == (255, 0, 0)).all(axis=2)
    assert is_red.any() == has_thumbnail


def test_contact_sheet_distinguishes_long_labels_that_differ_in_middle(make_dataset):
    dataset = make_dataset(TASKS, [[0, 0]])
    left, right = (f"a long start that both labels share, {infix}, and as long an end" for infix in "LR")
    contact_sheets = {
        render_label_issues([DatasetLabelIssue(0, "side", *labels, 0.9)], dataset)
        for labels in [(left, right), (right, left)]
    }
    assert len(contact_sheets) == 2
