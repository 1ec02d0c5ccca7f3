"""The base class of the commands' results."""

from abc import ABC, abstractmethod
from dataclasses import InitVar
from typing import TYPE_CHECKING, Any, ClassVar

from mtl_core.runtime.terminal import escape_control_characters

# `table: PythonOnly[DataFrame] = UNSET` declares an attribute that `--json`, `asdict` and `==` exclude.
if TYPE_CHECKING:
    type PythonOnly[T] = T
else:
    PythonOnly = InitVar
UNSET: Any = None  # `dataclasses.replace` copies such an attribute only if it has a default.


class Result(ABC):
    """A dataclass whose `repr` is the summary that its command prints."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        # `dataclass` generates a `__repr__` unless the class itself defines one.
        cls.__repr__ = Result.__repr__  # type: ignore[method-assign]

    def __post_init__(self, *python_only_values: object) -> None:
        names = [name for name, field in self.__dataclass_fields__.items() if isinstance(field.type, InitVar)]
        vars(self).update(zip(names, python_only_values, strict=True))

    def __repr__(self) -> str:
        return escape_control_characters("\n".join(self.format_summary()).strip("\n"))

    @abstractmethod
    def format_summary(self) -> list[str]:
        """Return the lines that the command prints."""
