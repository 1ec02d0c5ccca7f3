"""The backbones and the image sizes that a study's settings ask it to choose from."""

import json
from dataclasses import dataclass
from typing import Self

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.errors import MtlError
from mtl_core.inference.images import open_header
from mtl_core.inference.task import Indices
from mtl_core.settings.commands import TuneSettings
from mtl_core.settings.loading import replace_settings
from mtl_core.settings.model import DEFAULT_BACKBONE, LARGER_BACKBONE

PRESET_BACKBONES = (DEFAULT_BACKBONE, LARGER_BACKBONE)
PRESET_IMAGE_SIZES = (336, 448)  # besides the default, in ascending order

_MAX_MEASURED_IMAGES = 32


@dataclass(frozen=True, kw_only=True)
class SelectionRequest:
    """What `preset` and `search.backbone` ask for. A plan has their outcome in place of them."""

    settings: TuneSettings  # without those two
    backbones: tuple[str, ...]
    image_sizes: tuple[int, ...]  # besides that of `settings`
    key: str  # the two values as the user provided them, which a resumed study must not change

    @classmethod
    def from_settings(cls, settings: TuneSettings) -> Self | None:
        """Return None if the settings ask for no selection. The preset varies no setting that is provided."""
        is_best, searched = settings.preset == "best", _list_searched_backbones(settings)
        if not (is_best or searched):
            return None
        option = "--preset best" if is_best else "A search of backbone"
        if settings.start_from:
            raise MtlError(
                f"{option} can't be combined with --start-from {settings.start_from}: those weights fit "
                "one backbone and one image size. Omit one of them."
            )
        if not settings.pretrained:
            raise MtlError(
                f"{option} compares pretrained features, and --no-pretrained has none. Omit one of them."
            )
        has_backbone = _is_provided(settings, "backbone") or settings.backbone_file is not None
        has_size = _is_provided(settings, "image_size") or "image_size" in settings.search
        ranges = {key: value for key, value in settings.search.items() if key != "backbone"}
        return cls(
            settings=replace_settings(settings, preset=None, search=ranges),
            backbones=searched or ((settings.backbone,) if has_backbone else PRESET_BACKBONES),
            image_sizes=PRESET_IMAGE_SIZES if is_best and not has_size else (),
            key=json.dumps({"preset": "best" if is_best else "default", "backbone": searched}),
        )

    def get_backbone_settings(self, backbone: str) -> TuneSettings:
        """Return the settings for one of `backbones`. Only `settings.backbone` gets `backbone_file`."""
        weights_path = self.settings.backbone_file if backbone == self.settings.backbone else None
        return replace_settings(self.settings, backbone=backbone, backbone_file=weights_path)

    def list_image_sizes(self, dataset: Dataset, rows: Indices) -> list[int]:
        """Return those of `image_sizes` that the median longer dimension of the images in `rows` reaches."""
        if not self.image_sizes:
            return []
        lengths = []
        for row in rows[:_MAX_MEASURED_IMAGES]:
            with open_header(dataset.images[row].read_bytes()) as image:
                lengths.append(max(image.size))
        return [size for size in self.image_sizes if size <= np.median(lengths)]


def _list_searched_backbones(settings: TuneSettings) -> tuple[str, ...]:
    names = settings.search.get("backbone", [])
    if not isinstance(names, list):
        raise MtlError("search can't give backbone a range. List its values, as in [resnet18, resnet50].")
    names = [replace_settings(settings, backbone=name).backbone for name in names]
    if names and settings.backbone_file and settings.backbone not in names:
        raise MtlError(
            f"backbone_file {settings.backbone_file} holds the weights of {settings.backbone}, which is not "
            f"among the searched backbones: {', '.join(names)}. Pass the file's architecture as --backbone."
        )
    return tuple(dict.fromkeys(names))


def _is_provided(settings: TuneSettings, key: str) -> bool:
    # A logged settings file has every key, so a default value in it is no choice of the user's.
    is_logged_default = (
        settings.filled_in and getattr(settings, key) == TuneSettings.model_fields[key].default
    )
    return key in settings.model_fields_set and not is_logged_default
