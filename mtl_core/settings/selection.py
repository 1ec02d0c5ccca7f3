"""The settings of `mtl select`."""

from pydantic import Field

from mtl_core.settings.data import DataSettings
from mtl_core.settings.model import ModelSettings
from mtl_core.settings.output import OutputSettings
from mtl_core.settings.types import DataLocations, Device, LocalPath, SettingsGroup, WeightsByTask


class BatchSettings(SettingsGroup):
    pool: DataLocations | None = Field(
        None,
        description="Unlabelled images: a directory, archive or table. Unlabelled rows of the data are too.",
    )
    count: int = Field(20, ge=1, le=2000, description="How many images to select.")
    out: LocalPath | None = Field(
        None, description="The batch to write, a .csv file. By default a new one here."
    )
    random_fraction: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The part of the batch that is drawn at random, for the held-out splits. By default 0.2; "
        "0.5 until 50 labelled images can be held out; 0 if you have a validation split.",
    )
    label_studio: bool = Field(False, description="Also write Label Studio tasks and a labelling config.")
    importance: WeightsByTask = Field(
        {}, description="How much tasks count in the selection, as a=3. By default 1 each."
    )


class SelectSettings(ModelSettings, OutputSettings, DataSettings, BatchSettings):
    name: str | None = Field(
        None,
        description="The model that the labels are for, which names the experiment and its learning curve.",
    )
    device: Device = "auto"
