"""The columns that a model reads besides its images: the item that each shows, and the table inputs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from .task import Task

NUMBER, CATEGORY = "number", "category"  # the types of an input column


@dataclass(frozen=True, kw_only=True)
class ItemSchema:
    """The item and input columns of a dataset or a model. An instance with neither is false."""

    item_source: str = ""  # what identifies the items in a dataset, in the syntax of `--group`
    item_column: str = ""  # the same in a request; "" if each of its rows is one item
    image_columns: tuple[str, ...] = ()  # of a table that has several images in a row
    item_tasks: tuple[str, ...] = ()  # the tasks that get one prediction for each item
    input_types: Mapping[str, str] = field(default_factory=dict)  # by column name

    def __bool__(self) -> bool:
        return bool(self.item_tasks or self.input_types)

    @property
    def required_columns(self) -> list[str]:
        """The columns that a request needs besides the images."""
        return [*filter(None, [self.item_column]), *self.input_types]

    def restrict_tasks(self, tasks: Iterable[Task]) -> Self:
        """Return a copy that names no task outside `tasks`, and no item column unless a task needs it."""
        item_tasks = tuple(task.name for task in tasks if task.name in self.item_tasks)
        return replace(self, item_tasks=item_tasks, item_column=self.item_column if item_tasks else "")

    def is_subset_of(self, other: Self) -> bool:
        """Return whether data that was read for `other` has all that a model of this schema reads."""
        has_items = not self.item_tasks or (self.item_source == other.item_source and bool(other.item_tasks))
        return has_items and self.input_types.items() <= other.input_types.items()

    def to_dict(self) -> dict[str, Any]:
        return {
            "item_source": self.item_source,
            "item_column": self.item_column,
            "image_columns": list(self.image_columns),
            "item_tasks": list(self.item_tasks),
            "input_types": dict(self.input_types),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            item_source=stored["item_source"],
            item_column=stored["item_column"],
            image_columns=tuple(stored["image_columns"]),
            item_tasks=tuple(stored["item_tasks"]),
            input_types=stored["input_types"],
        )


NO_ITEMS = ItemSchema()
