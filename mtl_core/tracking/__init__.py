"""Runs and the model registry, in MLflow."""

from mtl_core.tracking.verbosity import import_mlflow

import_mlflow()
