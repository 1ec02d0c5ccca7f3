"""The package version. `mlflow run` uses a checkout that isn't installed, and so has no package metadata."""

VERSION = "0.2.0"
