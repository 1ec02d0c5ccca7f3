"""The tags of a model version: short scores for the registry's list page, and JSON metadata."""

import json
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from mlflow.entities.model_registry import ModelVersion

from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.runtime.formatting import format_list
from mtl_core.tasks import Scores
from mtl_core.tracking.runs import sanitize_key

UNDEPLOYABLE_TAG = "mtl.undeployable"
DUPLICATE_TAG = "mtl.duplicate_of"  # on a run's second version, if deleting it is denied
REGISTERED_TAG = "mtl.registered"  # set last, after the alias
PREVIOUS_CHAMPION_TAG = "mtl.previous_champion"  # the version that this one replaced as the champion

_TASK_NAMES_TAG = "mtl.tasks"
_TASK_TYPES_TAG = "mtl.kinds"
_LABELS_TAG = "mtl.labels"
_SCORES_TAG = "mtl.scores"
_MODEL_VERSIONS_TAG = "mlflow.modelVersions"  # the only source of versions for the UI's Models tab
_MAX_SCORE_TAG_COUNT = 6  # With more, one version fills the list page.
_MAX_TAG_LENGTH = 16_000  # characters that fit MySQL's 64 KB column, the smallest that MLflow uses


def build_score_tags(validation_scores: Scores, test_scores: Scores | None) -> dict[str, str]:
    """Build one tag per task from its primary metric, such as `test/species: 93.8% accuracy`."""
    split = "test" if test_scores else "val"
    tags = {}
    for task_name, scores in islice((test_scores or validation_scores).items(), _MAX_SCORE_TAG_COUNT):
        metric_name, value = next(iter(scores.format_cells().items()))
        tags[sanitize_key(f"{split}/{task_name}")] = f"{value} {metric_name}"
    return tags


def format_version_scores(version: ModelVersion) -> str:
    """Format the tags of `build_score_tags`, as `test/species 93.8% accuracy`. Others' versions have none."""
    tags = sorted(item for item in version.tags.items() if item[0].startswith(("test/", "val/")))
    return format_list((f"{key} {value}" for key, value in tags), 3)


def build_metadata_tags(
    tasks: Sequence[Task], scores: Mapping[str, object], synthetic: bool
) -> dict[str, str]:
    return {
        **_encode_json_tag(_TASK_NAMES_TAG, [task.name for task in tasks]),
        **_encode_json_tag(_TASK_TYPES_TAG, {task.name: task.type_name for task in tasks}),
        **_encode_json_tag(_LABELS_TAG, {task.name: task.labels for task in tasks}),
        **_encode_json_tag(_SCORES_TAG, {**scores, "synthetic": True} if synthetic else dict(scores)),
    }


def build_version_list_tag(model_tags: Mapping[str, str], name: str, number: int) -> dict[str, str]:
    """Build the tag that lists a logged model's versions, with version `number` of `name` listed once."""
    entries = json.loads(model_tags.get(_MODEL_VERSIONS_TAG) or "[]")
    other_entries = [entry for entry in entries if (entry["name"], int(entry["version"])) != (name, number)]
    return {_MODEL_VERSIONS_TAG: json.dumps([*other_entries, {"name": name, "version": str(number)}])}


def read_task_types(version: ModelVersion) -> dict[str, str]:
    """Return each task's type name, or an empty dict for a version that mtl-core didn't create."""
    task_types: dict[str, str] = _decode_json_tag(version, _TASK_TYPES_TAG) or {}
    # Format 1 has no types tag: every task was multiclass.
    return task_types or dict.fromkeys(_decode_json_tag(version, _TASK_NAMES_TAG) or [], "label")


def is_synthetic(version: ModelVersion) -> bool:
    return bool((_decode_json_tag(version, _SCORES_TAG) or {}).get("synthetic"))


def _encode_json_tag(key: str, value: object) -> dict[str, str]:
    """Serialize `value`. Text beyond one tag's limit continues in `<key>.1`, `<key>.2` and so on."""
    text = json.dumps(value, ensure_ascii=False)
    return {
        f"{key}.{index}" if index else key: text[start : start + _MAX_TAG_LENGTH]
        for index, start in enumerate(range(0, len(text), _MAX_TAG_LENGTH))
    }


def _decode_json_tag(version: ModelVersion, key: str) -> Any:
    """Invert `_encode_json_tag`. Return None if the tag is absent."""
    chunk_keys = (key, *(f"{key}.{index}" for index in range(1, len(version.tags))))
    try:
        return json.loads("".join(version.tags.get(chunk_key, "") for chunk_key in chunk_keys) or "null")
    except json.JSONDecodeError as error:
        raise MtlError(
            f"The tag {key} of models:/{version.name}/{version.version} isn't valid JSON: {error}. "
            "Correct it in the MLflow UI, or choose another name with --name."
        ) from None
