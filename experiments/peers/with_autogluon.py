"""Fit AutoGluon MultiModal once for each task. It needs a separate environment.

    python with_autogluon.py TABLE EPOCHS [PRESET]

The preset decides the epochs. Without one, AutoGluon uses its default, which fine-tunes CAFormer-B36.
"""

import json
import sys

import pandas as pd
from autogluon.multimodal import MultiModalPredictor


def main():
    table, preset = pd.read_csv(sys.argv[1]), next(iter(sys.argv[3:]), None)
    accuracies = [fit_and_score(table, task, preset) for task in table.filter(like="task_")]
    print(json.dumps({"accuracy": accuracies}))


def fit_and_score(table, task, preset):
    """Return the task's accuracy on the test split, or on validation if there is none."""
    rows = table[table[task] >= 0]
    train, val, test = (rows.loc[rows.split == split, ["path", task]] for split in ("train", "val", "test"))
    problem_type = "multiclass" if train[task].nunique() > 2 else "binary"
    predictor = MultiModalPredictor(task, problem_type, presets=preset, eval_metric="accuracy", path=task)
    predictor.fit(train, tuning_data=val, column_types={"path": "image_path"}, seed=0)
    held_out = test if len(test) else val
    return float((predictor.predict(held_out[["path"]]).to_numpy() == held_out[task].to_numpy()).mean())


if __name__ == "__main__":
    main()
