"""The record of the data that a model was trained, selected and tested on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

PROVENANCE_FILE = "provenance.json"


@dataclass(frozen=True)
class Provenance:
    """What later evaluation needs to know about a model's data. Digests are files' SHA-256, in hex."""

    train_digests: list[str] = field(default_factory=list)
    validation_digests: list[str] = field(default_factory=list)
    label_names: dict[str, Any] = field(default_factory=dict)
    group_columns: list[str] = field(default_factory=list)
    has_heic_images: bool = False  # among the training and validation files
    test_digests: list[str] = field(default_factory=list)  # the files behind the accuracy bounds
    # Only models of format 2 hold subject hashes. Short IDs can be guessed from them, so they aren't written.
    train_subjects: list[str] = field(default_factory=list)
    validation_subjects: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {
            "trained_on": self.train_digests,
            "chosen_on": self.validation_digests,
            "label_names": self.label_names,
            "grouped_by": self.group_columns,
            "heic": self.has_heic_images,
            "tested_on": self.test_digests,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            train_digests=stored["trained_on"],
            validation_digests=stored["chosen_on"],
            label_names=stored["label_names"],
            group_columns=stored["grouped_by"],
            has_heic_images=stored["heic"],
            test_digests=stored["tested_on"],
        )
