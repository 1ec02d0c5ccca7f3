"""The settings of the commands that train, check or change data and stores."""

import warnings

from pydantic import Field

from mtl_core.settings.data import DataSettings, SourceSettings
from mtl_core.settings.extensions import ExtensionSettings
from mtl_core.settings.model import ModelSettings
from mtl_core.settings.output import OutputSettings, RegistrySettings, SliceSettings
from mtl_core.settings.search import SearchSettings
from mtl_core.settings.training import TrainingSettings
from mtl_core.settings.types import (
    DataLocation,
    DataLocations,
    Device,
    LocalPath,
    SettingsGroup,
)

# The settings that a study may vary between trials, besides the loss weights.
SEARCHABLE_SETTINGS = (
    *(
        key
        for key in TrainingSettings.model_fields
        if key not in ("weights", "importance", "score", "precision", "device")
        and key not in (*ExtensionSettings.model_fields, "views", "callbacks")
    ),
    *("blocks", "tail_start", "rank", "image_size", "normalise", "neck", "neck_width"),
)

# The settings that hold the path or the URL of an input.
LOCATION_SETTINGS = ("data", "val", "test", "root", "backbone_file")

# The settings that may change when a run is resumed. Inputs may move, since their content is compared.
MUTABLE_ON_RESUME = (
    *("trials", "timeout", "workers", "ray", "device"),
    *("promote", "register", "blend", "gallery"),
    *("run_name", "tag", "slice_by"),
    *LOCATION_SETTINGS,
)


# The field `register` shadows `ABCMeta.register`. Pydantic warns about that, and makes the method the default
# in any subclass that doesn't declare the field again.
_REGISTER_FIELD = Field(True, description="Make the model a version in the registry.")

with warnings.catch_warnings(action="ignore"):
    # Fields are listed from the last base to the first, and --help follows that order.
    class TrainSettings(
        TrainingSettings, ModelSettings, SliceSettings, OutputSettings, RegistrySettings, DataSettings
    ):
        register: bool = _REGISTER_FIELD
        refit: bool | None = Field(
            None,
            description="Train the model again, with a test split also on the validation rows. "
            "By default for an ensemble, and for train at depths token and neck.",
        )
        folds: int | None = Field(
            None, ge=2, le=20, description="Rank on out-of-fold answers for every row outside the test split."
        )
        start_from: str | None = Field(
            None, description="A run on the same data, whose best weights to start from."
        )

    class TuneSettings(SearchSettings, TrainSettings):
        register: bool = _REGISTER_FIELD


class RegisterSettings(ExtensionSettings, RegistrySettings):
    name: str | None = Field(None, description="The registered model. By default the run's own.")
    alias: str | None = Field(
        None, description="The version's alias. By default champion if it is the first, else challenger."
    )
    data: DataLocations | None = Field(None, description="Where the run's data is now, if not where it was.")
    val: DataLocation | None = Field(None, description="The same for its validation data.")
    test: DataLocation | None = Field(None, description="The same for its test data.")
    root: DataLocation | None = Field(None, description="The same for the folder that its paths start from.")
    device: Device = "auto"


class CleanSettings(SettingsGroup):
    name: str | None = Field(
        None, description="Clean only this registered model and its studies. Required on a server."
    )
    keep: int = Field(3, ge=1, description="How many of each model's newest versions to keep.")


class CheckSettings(ModelSettings, DataSettings):
    name: str | None = Field(None, description="The registered model whose splits a run would inherit.")
    picture: LocalPath | None = Field(
        None, description="Where the picture of suspect labels goes. By default a new file here."
    )
    out: LocalPath | None = Field(
        None, description="Where the batch of suspect labels goes. By default beside the picture, as .csv."
    )
    device: Device = "auto"


class AugmentSettings(SourceSettings):
    out: LocalPath | None = Field(None, description="The folder for the copies and their table.")
    times: int = Field(1, ge=1, le=1000, description="How many copies each training image gets.")
    seed: int = Field(0, ge=0, lt=2**32, description="The seed of the alterations.")
    crop: bool = Field(True, description="Crop at random. Off unless given, if a task is a set or a number.")
    colour: bool = Field(False, description="Shift each colour channel. Wrong for labels that name a colour.")
    rotate: bool = Field(True, description="Rotate by up to 15° either way, and scale.")
    half_turns: bool = Field(False, description="Rotate by up to 180°. Wrong for digits, or left and right.")
    perspective: bool = Field(True, description="Warp the perspective.")
