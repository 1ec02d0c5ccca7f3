import datetime

import pytest

from mtl_core import MtlError
from mtl_core.settings.loading import validate_settings
from mtl_core.settings.output import OutputSettings


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("a=1,b=2", {"a": "1", "b": "2"}),
        (("a=1", "team/owner=x=y"), {"a": "1", "team/owner": "x=y"}),
        ("note=first, second", {"note": "first, second"}),
        ({"day": datetime.date(2027, 1, 8), 1: 2.5}, {"day": "2027-01-08", "1": "2.5"}),
    ],
)
def test_tag_is_parsed_from_each_interface(value, expected):
    assert validate_settings(OutputSettings, {"tag": value}).tag == expected


@pytest.mark.parametrize(
    "value",
    [
        "a",
        "=1",
        "mtl.kind=x",
        "MLflow.parentRunId=x",
        "state=x",
        "../a=1",
        "a`b=1",
        {"a": None},
        {"a": "x" * 5001},
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_or_reserved_tag_raises(value):
    with pytest.raises(MtlError, match="Invalid tag="):
        validate_settings(OutputSettings, {"tag": value})
