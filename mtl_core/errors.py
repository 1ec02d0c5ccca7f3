"""The exceptions that are shown to users as a message, without a traceback."""

import re
import shlex


def redact_credentials(text: str) -> str:
    """Replace the passwords, signatures and tokens of URLs and connection strings with `***`."""
    text = re.sub(r"(://[^\s:/@]*):[^\s]*@", r"\1:***@", text)
    text = re.sub(r"(?i)([?&][\w-]*(?:sig|signature|token)=)[^\s&]+", r"\1***", text)  # of a signed URL
    return re.sub(r"(?i)(password=)[^\s&]+", r"\1***", text)


class MtlError(Exception):
    """An error that the user can fix. The message names the invalid value and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_credentials(message))


class AmbiguousDataError(MtlError):
    """The data can be read in several ways, and one setting selects among them.

    `choices` maps each candidate value of `setting` to its explanation, the most likely first.
    """

    _CHOICES_HEADING = "\nRun the command again with one of these:\n"

    def __init__(self, description: str, setting: str, choices: dict[str, str]) -> None:
        self.setting = setting
        self.choices = choices
        option = f"--{setting.replace('_', '-')}"
        lines = [f"  {option} {shlex.quote(value)}    # {effect}" for value, effect in choices.items()]
        super().__init__(description + self._CHOICES_HEADING + "\n".join(lines))

    @property
    def description(self) -> str:
        """The message without the choices. It is derived, since staging rewrites the paths in `args`."""
        return str(self).rpartition(self._CHOICES_HEADING)[0]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.description, self.setting, self.choices)


class StoreError(MtlError):
    """A disk or a server failed. No trial caused it, so a study stops and can be resumed."""
