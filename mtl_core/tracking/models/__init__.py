"""Logging a bundle as an MLflow model, and loading a model of any format."""

from mtl_core.tracking.models.loading import LoadedModel, load_model
from mtl_core.tracking.models.provenance import Provenance
from mtl_core.tracking.models.saving import log_model

__all__ = ["LoadedModel", "Provenance", "load_model", "log_model"]
