"""The settings that locate, read and split a dataset."""

import re
from itertools import starmap
from typing import Any, Literal

from pydantic import Field, TypeAdapter, field_validator

from mtl_core.settings.types import DataLocation, DataLocations, LabelNames, NameList, SettingsGroup

NO_GROUP = ("none",)
NO_SPLITS = "none"
NO_EXCLUSIONS = ("none",)
FILE_NAME_PREFIX = "name:"  # of an item of `group` that is a regular expression over file names

_NAME_ITEM_START = rf"(?:level\d+/)*{FILE_NAME_PREFIX}"

LabelCase = Literal["auto", "keep", "merge"]


def split_name_pattern(item: str) -> tuple[list[str], str] | None:
    """Return the directory levels and the regex of a `group` item such as `level1/name:REGEX`, or None."""
    if not re.match(_NAME_ITEM_START, item):
        return None
    levels, _, regex = item.partition(FILE_NAME_PREFIX)
    return levels.split("/")[:-1], regex


def _format_task_declaration(name: object, definition: object) -> str:
    """Convert one entry of a YAML mapping to the syntax of `--tasks`: `name[=a+b][:type]`."""
    if isinstance(definition, dict) and len(definition) == 1:
        [(task_type, columns)] = definition.items()
        return f"{_format_task_declaration(name, columns)}:{task_type}"
    if isinstance(definition, list):
        return f"{name}={'+'.join(map(str, definition))}"
    return str(name) if definition is None else f"{name}:{definition}"


class SourceSettings(SettingsGroup):
    data: DataLocations | None = Field(
        None,
        description="A table, directory or archive: its path, or its s3:// or like URL. "
        "Several are combined: repeat the option, or write a.csv,b.csv.",
    )
    root: DataLocation | None = Field(
        None, description="The folder that paths start from, if not the table's."
    )
    tasks: NameList = Field(
        (),
        description="The columns to learn, with their kinds where those are unclear, as dx,age:number,"
        "tags:set. Yes-or-no columns make one task as found=a+b+c:set.",
    )
    group: NameList = Field(
        (),
        description="Columns, directory levels or a part of the file name whose rows share a split, as "
        "patient,level2,name:REGEX. Or none. By default, the subjects are detected.",
    )
    exclude: NameList = Field(
        (), description="Subdirectories of the data, or files near it, to skip, as runs,old.csv. Or none."
    )
    path_column: str | None = Field(
        None, description="The column that names the images, if several do. Or several, as front,back."
    )
    split_column: str | None = Field(
        None,
        description="The column of your own splits; fold:val=0,test=1 says which is which. "
        "Or none, to draw new splits.",
    )
    encoding: str | None = Field(
        None, description="The text encoding of the tables and of the names in archives, if not UTF-8."
    )
    skip_unreadable: bool = Field(False, description="Go on without the images that can't be read.")
    label_names: LabelNames = Field({}, description="Names for numbered labels: {species: [rabbits, rats]}.")
    label_case: LabelCase = Field("auto", description="Whether AA and Aa are kept apart, if both are common.")

    @field_validator("tasks", mode="before")
    @classmethod
    def _parse_task_mappings(cls, value: Any) -> Any:
        """Accept `age: number`, `tags: [a, b]` and `tags: {set: [a, b]}`, alone or as items of a list."""
        items = [value] if isinstance(value, dict) else value
        if not isinstance(items, list | tuple):
            return value
        declarations: list[object] = []
        for item in items:
            declarations += (
                starmap(_format_task_declaration, item.items()) if isinstance(item, dict) else [item]
            )
        return declarations

    @field_validator("group", mode="before")
    @classmethod
    def _parse_scalar_group(cls, value: Any) -> Any:
        """Accept null, a column name that YAML parsed as a number, and commas in a trailing pattern."""
        if value is None:
            return ()
        if isinstance(value, str) and not value.rstrip().endswith('"'):
            columns, *patterns = re.split(rf"(?:^|,)\s*(?={_NAME_ITEM_START})", value)
            if patterns and columns.count('"') % 2 == 0:
                return (*TypeAdapter(NameList).validate_python(columns), *patterns)
        return str(value) if isinstance(value, int | float) else value

    @field_validator("group")
    @classmethod
    def _check_name_patterns(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for _, regex in filter(None, map(split_name_pattern, names)):
            try:
                re.compile(regex)
            except (re.PatternError, OverflowError) as error:
                raise ValueError(f"{regex} is not a valid regular expression: {error}") from None
        return names

    @field_validator("group")
    @classmethod
    def _normalize_no_group(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return NO_GROUP if tuple(name.lower() for name in names) == NO_GROUP else names


class DataSettings(SourceSettings):
    val: DataLocation | None = Field(None, description="Validation data. By default, held out from the data.")
    test: DataLocation | None = Field(
        None, description="Test data. Held out from the data if it has no splits."
    )
    item: str | None = Field(
        None,
        description="The column whose rows show one item, such as a house. They share a split, and a task "
        "that is constant within items is predicted from all of their images.",
    )
    inputs: NameList = Field(
        (), description="Columns to predict from as well as the images, as area,bedrooms,zipcode:category."
    )
    hierarchy: NameList = Field(
        ("auto",), description="Tasks that determine others, as species:class,... Or auto, or none."
    )
    seed: int = Field(0, ge=0, lt=2**32, description="The seed of training and of the search.")
    split_seed: int | None = Field(
        None,
        ge=0,
        lt=2**32,
        description="Draws other splits. By default that of the name's last version, or 0.",
    )


def get_item_settings(settings: SourceSettings) -> tuple[str | None, tuple[str, ...]]:
    """Return `item` and `inputs`. A command that uses a model has neither, since the model names them."""
    return (settings.item, settings.inputs) if isinstance(settings, DataSettings) else (None, ())
