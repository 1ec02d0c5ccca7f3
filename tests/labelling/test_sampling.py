from dataclasses import replace

import numpy as np
import pytest

from mtl_core.labelling.pool import find_candidates
from mtl_core.labelling.quick_model import collect_examples
from mtl_core.labelling.sampling import select_batch
from mtl_core.settings.selection import SelectSettings
from mtl_core.statistics.kernel_ridge import normalize_features
from tests.data.splits.samples import build_inventory, make_sample, mark_selected

pytestmark = pytest.mark.filterwarnings("error")


def select_from(samples, features, task_types=None, **options):
    inventory = build_inventory(samples)
    inventory = replace(inventory, task_types=task_types or inventory.task_types)
    examples, candidates = collect_examples(inventory), find_candidates(inventory, [])
    rows = [*examples.inventory_indices, *candidates]
    return select_batch(
        inventory, examples, candidates, normalize_features(features)[rows], SelectSettings(**options)
    )


def label_first_rows(cells_by_task, count):
    return [
        make_sample(index, *(str(cell) if index < count else "" for cell in cells))
        for index, cells in enumerate(zip(*cells_by_task, strict=True))
    ]


@pytest.fixture
def points():
    return np.random.default_rng(0).normal(size=(300, 4))


def test_start_without_labels_covers_every_cluster():
    clusters = np.repeat(np.arange(6), [100, 40, 20, 20, 10, 10])
    features = 8 * np.eye(6)[clusters] + np.random.default_rng(0).normal(0, 0.3, (200, 6))
    picks, _ = select_from(label_first_rows([clusters], 0), features, count=6, random_fraction=0)
    assert sorted(clusters[pick.index] for pick in picks) == list(range(6))
    assert {(pick.selected_by, len(pick.suggestions)) for pick in picks} == {("diversity", 0)}


@pytest.mark.parametrize(("ignored_task", "boundary_axis"), [("color", 0), ("species", 1)])
def test_picks_lie_at_boundary_of_important_task(points, ignored_task, boundary_axis):
    samples = label_first_rows([points[:, 0] > 0, points[:, 1] > 0], 100)
    picks, _ = select_from(samples, points, count=10, random_fraction=0, importance={ignored_task: 0})
    distances = np.abs(points[[pick.index for pick in picks]]).mean(axis=0)
    assert distances[boundary_axis] < 0.35 < distances[1 - boundary_axis]


def test_random_picks_of_all_rounds_are_independent_of_model(points):
    def run_rounds(axis):
        cells, random_rows = points[:, axis] > 0, []
        samples = label_first_rows([cells], 60)
        for _ in range(4):
            for pick in select_from(samples, points, count=40)[0]:
                assert not any(samples[pick.index].record.labels)
                samples[pick.index] = mark_selected(
                    make_sample(pick.index, str(cells[pick.index])), pick.selected_by
                )
                random_rows += [pick.index] * (pick.selected_by == "random")
        return random_rows

    assert len(rows := run_rounds(0)) == 32
    assert rows == run_rounds(1)


@pytest.mark.parametrize(("labeled_count", "split", "expected"), [(10, "", 10), (60, "", 4), (60, "val", 0)])
def test_default_random_count_depends_on_held_out_rows(points, labeled_count, split, expected):
    samples = label_first_rows([points[:, 0] > 0], labeled_count)
    samples[0] = make_sample(0, "True", split=split)
    assert [pick.selected_by for pick in select_from(samples, points)[0]].count("random") == expected


def test_small_pool_is_selected_completely(points):
    picks, _ = select_from(label_first_rows([points[:, 0] > 0], 293), points)
    assert sorted(pick.index for pick in picks) == list(range(293, 300))


def test_cv_score_excludes_selected_rows():
    classes = np.arange(80) % 2
    features = 5 * np.eye(2, 30)[classes] + np.random.default_rng(0).normal(0, 0.5, (80, 30))
    samples = label_first_rows([classes], 70)
    samples[:6] = [mark_selected(make_sample(index, str(1 - classes[index]))) for index in range(6)]
    [accuracy] = select_from(samples, features)[1].cv_scores.values()
    assert accuracy > 66 / 70


def test_multilabel_and_regression_tasks_get_scores_and_suggestions(points):
    tags = np.where(points[:, 0] > 0, '["a", "b"]', '["a"]')
    picks, model = select_from(
        label_first_rows([tags, 50 + 10 * points[:, 1]], 150), points, ("set", "number")
    )
    assert min(model.cv_scores.values()) > 0.4
    assert np.mean([pick.suggestions["species"] == tags[pick.index] for pick in picks]) > 0.7
    assert (
        np.mean([abs(float(pick.suggestions["color"]) - 50 - 10 * points[pick.index, 1]) for pick in picks])
        < 4
    )


def test_suggestions_follow_hierarchy(points):
    children = np.random.default_rng(1).integers(4, size=300)
    picks, _ = select_from(label_first_rows([children, children // 2], 100), points, count=100)
    assert all(int(pick.suggestions["species"]) // 2 == int(pick.suggestions["color"]) for pick in picks)


def test_candidates_exclude_duplicates_listed_rows_and_held_out_subjects():
    samples = [
        make_sample(0, "a"),
        make_sample(1, "b", split="test", subject="p"),
        make_sample(2, "", near_duplicate_id=0),
        make_sample(3, "", subject="p"),
        make_sample(4, "", split="val"),
        mark_selected(make_sample(5, "")),
        make_sample(6, "", duplicate_id=5),
        make_sample(7, ""),
        make_sample(8, "", near_duplicate_id=7),
        make_sample(9, ""),
    ]
    assert sorted(find_candidates(build_inventory(samples), [])) in ([7, 9], [8, 9])


def test_candidates_include_frames_of_fixed_camera():
    samples = [make_sample(index, "a" * (index < 2), near_duplicate_id=0) for index in range(5)]
    assert sorted(find_candidates(build_inventory(samples), [])) == [2, 3, 4]
