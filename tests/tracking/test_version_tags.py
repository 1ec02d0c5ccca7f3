from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.tasks import TASK_TYPE_NAMES
from mtl_core.tracking import version_tags

TASK_NAMES = st.text(st.sampled_from(',:" \n\r') | st.characters(exclude_categories=["Cs"]), min_size=1)


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(TASK_NAMES, st.sampled_from(TASK_TYPE_NAMES), min_size=1))
def test_task_types_round_trip_through_tags(task_types):
    tasks = [Task(name, (), type_name) for name, type_name in task_types.items()]
    tags = version_tags.build_metadata_tags(tasks, {}, synthetic=False)
    assert version_tags.read_task_types(SimpleNamespace(tags=tags)) == task_types


def test_invalid_json_error_names_tag_and_version():
    version = SimpleNamespace(name="shapes", version=3, tags={"mtl.scores": "edited"})
    with pytest.raises(MtlError, match=r"mtl\.scores.*models:/shapes/3"):
        version_tags.is_synthetic(version)


def test_score_tag_contains_split_and_primary_metric():
    scores = {"age": SimpleNamespace(format_cells=lambda: {"mean error": "3.1", "images": "40"})}
    assert version_tags.build_score_tags(scores, None) == {"val/age": "3.1 mean error"}
