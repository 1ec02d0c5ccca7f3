"""Measure the coverage of 90% prediction intervals from models that are stacked on a model's outputs.

A ridge regression is fitted on all folds but one, and its split conformal interval on that one. Coverage and
MAE are measured on the test split, and averaged over the choices of that fold.
"""

import click
import numpy as np
from measurement import print_table
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mtl_core

COVERAGE = 0.9
FOLD_COUNT = 5


@click.command(help=__doc__)
@click.argument("data")
@click.option("--target", required=True, help="A column of numbers.")
@click.option("--group", help="As for `mtl train`.")
@click.option("--image-size", default=224, show_default=True)
def main(data, target, group, image_size):
    result = mtl_core.train(
        data, tasks=f"{target}:number", group=group, image_size=image_size, folds=FOLD_COUNT, register=False
    )
    rows = result.out_of_fold.dropna(subset=f"{target}_true")
    served = mtl_core.predict(result.model_uri, list(rows.path), embedding=True, frozen_embedding=True)
    features = {
        "embedding": np.array(list(served.embedding)),
        "the model's prediction": served[[target]].to_numpy(),
        "frozen_embedding": np.array(list(served.frozen_embedding)),
        "out-of-fold prediction": rows[[target]].to_numpy(),
    }
    targets, folds = rows[f"{target}_true"].to_numpy(float), rows.fold.fillna(-1).to_numpy(int)
    table = []
    for name, values in features.items():
        scores = [score_stacked_model(values, targets, folds, fold) for fold in range(FOLD_COUNT)]
        coverage, mae = np.mean(scores, axis=0)
        table.append([name, f"{coverage:.1%}", f"{mae:.3g}"])
    print_table(["feature", "coverage", "MAE"], table)


def score_stacked_model(features, targets, folds, calibration_fold):
    """Return the coverage and the MAE on the test rows, whose fold is -1."""
    is_test, is_calibration = folds == -1, folds == calibration_fold
    is_train = ~(is_test | is_calibration)
    model = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 5, 15)))
    errors = np.abs(model.fit(features[is_train], targets[is_train]).predict(features) - targets)
    level = min(COVERAGE * (1 + 1 / is_calibration.sum()), 1)
    radius = np.quantile(errors[is_calibration], level, method="higher")
    return (errors[is_test] <= radius).mean(), errors[is_test].mean()


if __name__ == "__main__":
    main()
