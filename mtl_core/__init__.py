"""Multi-task image classification on MLflow and Optuna."""

from mtl_core.api import (
    augment,
    check,
    clean,
    compare,
    draw_demo,
    evaluate,
    explain,
    export,
    load_network,
    predict,
    promote,
    register,
    select,
    train,
    tune,
)
from mtl_core.errors import MtlError
from mtl_core.version import VERSION

__version__ = VERSION
__all__ = [
    "MtlError",
    "augment",
    "check",
    "clean",
    "compare",
    "draw_demo",
    "evaluate",
    "explain",
    "export",
    "load_network",
    "predict",
    "promote",
    "register",
    "select",
    "train",
    "tune",
]
