"""The outcome of a study's backbone selection: its stored form, and its lines in the summary."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from mtl_core.reports.tables import format_table
from mtl_core.runtime.formatting import format_byte_size, format_percent, format_percentage_points
from mtl_core.statistics.intervals import Gain


@dataclass(frozen=True, kw_only=True)
class BackboneCandidate:
    """A backbone at an image size, with its probe score and its costs."""

    backbone: str
    image_size: int | str
    rows: int  # the training and validation rows that the probe had
    score: float  # the probe's mean score on held-out groups
    reference: str | None  # the label of the cheaper candidate that it was compared with
    gain: Gain | None  # over `reference`, on the same rows
    flops: int  # of the trunk, for one image
    trunk_bytes: int
    latency_seconds: float  # of the trunk, for one image on the training device

    @property
    def label(self) -> str:
        return format_candidate_label(self.backbone, self.image_size)

    def to_dict(self) -> dict[str, Any]:
        gain = self.gain
        return {
            "backbone": self.backbone,
            "image_size": self.image_size,
            "rows": self.rows,
            "score": self.score,
            "reference": self.reference,
            "gain": gain and [gain.value, *gain.interval, gain.better, gain.worse],
            "flops": self.flops,
            "trunk_bytes": self.trunk_bytes,
            "latency_seconds": self.latency_seconds,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        gain = None
        if values["gain"]:
            value, low, high, better, worse = values["gain"]
            gain = Gain(value, (low, high), within_noise=low <= 0 <= high, better=better, worse=worse)
        return cls(
            backbone=values["backbone"],
            image_size=values["image_size"],
            rows=values["rows"],
            score=values["score"],
            reference=values["reference"],
            gain=gain,
            flops=values["flops"],
            trunk_bytes=values["trunk_bytes"],
            latency_seconds=values["latency_seconds"],
        )


@dataclass(frozen=True, kw_only=True)
class BackboneSelection:
    """The backbone and the image size that a study selected, and the candidates that it probed."""

    backbone: str
    image_size: int | str
    candidates: list[BackboneCandidate]  # in the order of probing, the cheapest first
    notes: list[str]  # one for each candidate that was skipped

    @property
    def label(self) -> str:
        return format_candidate_label(self.backbone, self.image_size)

    def to_dict(self) -> dict[str, Any]:
        return {
            "backbone": self.backbone,
            "image_size": self.image_size,
            "candidates": [candidate.to_dict() for candidate in self.candidates],
            "notes": self.notes,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(
            backbone=values["backbone"],
            image_size=values["image_size"],
            candidates=[BackboneCandidate.from_dict(candidate) for candidate in values["candidates"]],
            notes=values["notes"],
        )

    def format_summary(self) -> list[str]:
        lines = ["", f"Selected backbone: {self.label}."]
        if len(self.candidates) > 1:
            lines += [
                "Gains are a probe's, in points, on a sample of the training and validation rows:",
                *format_table(self._build_table()),
            ]
        return [*lines, *self.notes]

    def _build_table(self) -> list[list[str]]:
        table = [["", "candidate", "probe", "gain (95% interval)", "training time", "trunk size", "latency"]]
        numbers = {candidate.label: number for number, candidate in enumerate(self.candidates, 1)}
        for candidate in self.candidates:
            gain_text, time_ratio = "", "1×"
            if gain := candidate.gain:
                value, low, high = map(format_percentage_points, (gain.value, *gain.interval))
                gain_text = f"{value} over {numbers[candidate.reference or '']} ({low} to {high})"
                time_ratio = f"about {candidate.flops / self.candidates[0].flops:.1f}×"
            table.append(
                [
                    str(numbers[candidate.label]),
                    candidate.label,
                    format_percent(candidate.score),
                    gain_text,
                    time_ratio,
                    format_byte_size(candidate.trunk_bytes),
                    f"{1000 * candidate.latency_seconds:.1f} ms",
                ]
            )
        return table


def format_candidate_label(backbone: str, image_size: int | str) -> str:
    return f"{backbone} at {image_size} px"
