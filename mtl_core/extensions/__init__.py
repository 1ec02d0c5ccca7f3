"""Users' own code: the protocols that it implements, and how a run names, identifies and calls it."""

from mtl_core.extensions.errors import ExtensionError
from mtl_core.extensions.protocols import Callback, Loss, Metric, TrainingEvent, Transform

__all__ = ["Callback", "ExtensionError", "Loss", "Metric", "TrainingEvent", "Transform"]
