"""Which names a registered model may have, and which new versions may share a name with existing ones."""

from collections.abc import Mapping, Sequence

from mlflow import MlflowClient

from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.tracking.version_tags import is_synthetic
from mtl_core.tracking.versions import list_versions

_MAX_NAME_LENGTH = 200
_INVALID_NAME_CHARACTERS = "/\\:@?#%'\"`"  # MLflow rejects these, or misparses them in a URI or a filter.


def sanitize_model_name(text: str) -> str:
    """Return the valid model name that is closest to `text`."""
    name = "".join(
        char if char.isprintable() and char not in _INVALID_NAME_CHARACTERS else "-" for char in text
    )
    return name.lstrip(". ")[:_MAX_NAME_LENGTH].rstrip() or "model"


def require_valid_name(name: str) -> None:
    if name != sanitize_model_name(name):
        raise MtlError(
            f"{name!r} can't be a model's name. A name has 1 to {_MAX_NAME_LENGTH} characters, none of "
            f"{' '.join(_INVALID_NAME_CHARACTERS)}, no leading dot and no space at either end. "
            f"Try {sanitize_model_name(name)!r}."
        )


def require_same_tasks(name: str, expected_types: Mapping[str, str], tasks: Sequence[Task]) -> None:
    task_names = [task.name for task in tasks]
    if set(expected_types) != set(task_names):
        existing = f"predicts {', '.join(expected_types)}" if expected_types else "wasn't made by mtl-core"
        raise MtlError(
            f"The registered model {name!r} {existing}, but the new model predicts {', '.join(task_names)}. "
            "Choose another name with --name."
        )
    for task in tasks:
        if (expected_type := expected_types[task.name]) != task.type_name:
            raise MtlError(
                f"The registered model {name!r} predicts {task.name}:{expected_type}, but the new model "
                f"predicts {task.name}:{task.type_name}. Choose another name with --name, or write "
                f"{task.name}:{expected_type} in --tasks."
            )


def require_only_synthetic_versions(client: MlflowClient, name: str) -> None:
    if not all(map(is_synthetic, list_versions(client, name))):
        raise MtlError(
            f"The registered model {name!r} has versions trained on real data, but this one uses the "
            "synthetic demo dataset. Train with --data, or choose another name with --name."
        )
