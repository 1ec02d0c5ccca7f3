"""Splitting, label issues and augmentation, where they depend on the task type."""

import json

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

import mtl_core
from mtl_core.data.dataset import Dataset
from mtl_core.data.loading import load_dataset
from mtl_core.reports.label_issues import rank_label_issues
from mtl_core.settings.data import DataSettings
from mtl_core.statistics.kernel_ridge import normalize_features
from mtl_core.tasks import get_task_type_by_name


def test_split_is_stratified_by_tag_and_by_range(writable_shapes):
    rows = pd.read_csv(writable_shapes)[["path"]]
    rows["size"] = np.random.default_rng(0).permutation(len(rows)) + 0.5
    rows["tags"] = [f"tag{row // 2 % 4}|{'common' if row % 9 else 'rare'}" for row in range(len(rows))]
    rows.to_csv(writable_shapes, index=False)
    for seed in range(4):
        dataset = load_dataset(
            DataSettings(data=writable_shapes, tasks="size:number,tags:set", split_seed=seed)
        )
        for split in ("val", "test"):
            sizes, tags = dataset.get_split_targets(split)
            assert np.bincount((sizes.values // 18).astype(int), minlength=5).min() >= 2
            assert 1 <= tags.values[:, tags.labels.index("rare")].sum() <= 2


def test_missing_tag_and_missing_decimal_point_are_top_label_issues():
    rng = np.random.default_rng(0)
    indicators = rng.random((300, 3)) < 0.5
    features = np.repeat(indicators, 4, axis=1) + 0.2 * rng.normal(size=(300, 12))
    values = 20 + 10 * indicators.sum(axis=1) + rng.normal(size=300)
    outlier_row, untagged_row = 7, np.flatnonzero(indicators[:, 0])[-1]
    values[outlier_row] *= 10
    indicators[untagged_row, 0] = False
    cells_by_type = {
        "set": [json.dumps(np.array(list("abc"))[mask].tolist()) for mask in indicators],
        "number": list(map(repr, values.tolist())),
    }
    dataset = Dataset(
        name="issues",
        tasks=tuple(
            get_task_type_by_name(name).create_task(name, cells) for name, cells in cells_by_type.items()
        ),
        images=(),
        cells=tuple(map(tuple, cells_by_type.values())),
        splits=np.full(300, "train"),
        groups=np.arange(300),
    )

    tag_issue, value_issue = sorted(
        rank_label_issues(normalize_features(features), dataset)[:2], key=lambda issue: -issue.row
    )

    assert (tag_issue.task, tag_issue.row) == ("set", untagged_row)
    assert (tag_issue.given, tag_issue.predicted) == ("no a", "a")
    assert (value_issue.task, value_issue.row) == ("number", outlier_row)
    assert 8 < values[outlier_row] / float(value_issue.predicted) < 12


def test_augment_preserves_object_count_of_regression_task(tmp_path):
    for index in range(2):
        pixels = np.zeros((120, 200, 3), np.uint8)
        for top, left in ((4, 4), (4, 184), (104, 4), (104, 184), (50, 60 + 60 * index)):
            pixels[top : top + 12, left : left + 12] = 255
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    (tmp_path / "labels.csv").write_text("path,dots\n0.png,5\n1.png,6\n")

    mtl_core.augment(tmp_path / "labels.csv", tasks="dots:number", out=tmp_path / "out", times=10)

    images = [np.asarray(Image.open(path).convert("L")) for path in (tmp_path / "out/images").iterdir()]
    assert [ndimage.label(image > 128)[1] for image in images] == [5] * 20
