"""Task types: how each is parsed, trained, calibrated, scored, explained and exported.

`base.py` defines the interface. Each type is a subpackage that implements it, and is registered here.
"""

from collections.abc import Mapping

from mtl_core.inference.task import Task
from mtl_core.tasks.base import (
    Evidence,
    LabeledOutputs,
    LabelIssue,
    LabelIssueDetector,
    OnnxExporter,
    Scores,
    Targets,
    TaskScores,
    TaskType,
)
from mtl_core.tasks.multiclass import Multiclass
from mtl_core.tasks.multilabel import Multilabel
from mtl_core.tasks.regression import Regression

__all__ = [
    "TASK_TYPE_NAMES",
    "LabelIssue",
    "LabelIssueDetector",
    "LabeledOutputs",
    "Scores",
    "Targets",
    "TaskScores",
    "TaskType",
    "get_evidence",
    "get_onnx_exporter",
    "get_task_type",
    "get_task_type_by_name",
]

_REGISTRY: Mapping[str, TaskType] = {
    task_type.name: task_type for task_type in (Multiclass(), Multilabel(), Regression())
}
TASK_TYPE_NAMES = tuple(sorted(_REGISTRY))


def get_task_type(task: Task) -> TaskType:
    """Return the type of `task`."""
    return _REGISTRY[task.type_name]


def get_task_type_by_name(name: str) -> TaskType:
    """Return the task type that is stored as `name`, which must be in `TASK_TYPE_NAMES`."""
    return _REGISTRY[name]


def get_onnx_exporter(task: Task) -> OnnxExporter:
    """Return the ONNX exporter for `task`."""
    return get_task_type(task).onnx_exporter


def get_evidence(task: Task) -> Evidence:
    """Return the evidence function that saliency maps use for `task`."""
    return get_task_type(task).evidence
