"""The settings of the commands that use a trained model."""

from typing import Literal

from pydantic import Field

from mtl_core.settings.data import SourceSettings
from mtl_core.settings.output import OutputSettings, SliceSettings
from mtl_core.settings.types import DataLocation, Device, LocalPath, NameList, SettingsGroup


class ReviewSettings(SettingsGroup):
    target_accuracy: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="Mark the answers that a person should see, so that the rest reach this, such as 0.95.",
    )


class InferenceSettings(ReviewSettings):
    device: Device = Field(
        "cpu", description="Where the model runs: cpu, or cuda or cuda:N with onnxruntime-gpu."
    )


class EvaluateSettings(InferenceSettings, SliceSettings, OutputSettings, SourceSettings):
    tasks: NameList = Field((), description="The model's own tasks, which are the default.")
    split: Literal["train", "val", "test"] | None = Field(
        None, description="The split to score, if the data has splits. By default test, else val."
    )


class PredictSettings(InferenceSettings):
    embedding: bool = Field(False, description="Add each image's embedding, as a JSON list.")
    frozen_embedding: bool = Field(
        False, description="Add the frozen trunk's embedding, which has seen no label, for stacking."
    )
    root: DataLocation | None = Field(
        None, description="The directory that a table's paths start from, if not its own."
    )
    path_column: str | None = Field(
        None, description="The column of a table that names the images, if several do."
    )
    encoding: str | None = Field(
        None, description="The encoding of tables and of names in archives, if not UTF-8."
    )


class ExplainSettings(SettingsGroup):
    out: LocalPath | None = Field(None, description="The page to write. By default explanation.html here.")
    neighbours: int = Field(
        4, ge=0, le=50, description="How many of the nearest training images to show beside each image."
    )
    encoding: str | None = Field(None, description="The encoding of the names in archives, if not UTF-8.")


class ExportSettings(SettingsGroup):
    out: LocalPath | None = Field(None, description="The folder for the graph, its labels and its page.")
    precision: Literal["auto", "fp32", "fp16", "int8"] = Field(
        "auto", description="The graph's arithmetic. auto is the one that the model was scored in."
    )


class CompareSettings(OutputSettings, SourceSettings):
    tasks: NameList = Field((), description="The tasks to compare. By default all that both models answer.")
    split: Literal["train", "val", "test"] | None = Field(
        None, description="The split to compare on, if the data has splits. By default test, else val."
    )
