"""The bundle: a directory with a model's ONNX graph and the metadata that decodes its inputs and outputs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from .decoder import Decoder
from .fusion import FusionModel
from .images import ImageSize
from .intensity import IntensityMapping

# Covers the bundle's files and `Classifier`'s public methods, which later releases call in shipped copies.
# To change either, increment it and add an adapter for this format to `tracking/models/formats.py`.
MODEL_FORMAT_VERSION = 3

GRAPH_FILE = "model.onnx"
METADATA_FILE = "model.json"
FROZEN_EMBEDDING = "frozen_embedding"  # the graph's last output, if its trunk is frozen
NO_FROZEN_EMBEDDING_MESSAGE = (
    "This model has no frozen_embedding: its depth is partial or full, or an earlier release made it. "
    "Train one at depth token or neck, or use the out-of-fold predictions of --folds."
)


@dataclass(frozen=True)
class BundleMetadata:
    """The content of `model.json`."""

    image_size: ImageSize
    decoder: Decoder
    intensity: IntensityMapping
    fusion: FusionModel | None = None  # of a model with items or inputs

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": MODEL_FORMAT_VERSION,
            "image_size": self.image_size,
            "decoder": self.decoder.to_dict(),
            "intensity": self.intensity.to_dict(),
            **({"fusion": self.fusion.to_dict()} if self.fusion else {}),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        size = stored["image_size"]
        return cls(
            size if isinstance(size, int) else (size[0], size[1]),
            Decoder.from_dict(stored["decoder"]),
            IntensityMapping.from_dict(stored["intensity"]),
            FusionModel.from_dict(stored["fusion"]) if "fusion" in stored else None,
        )


def read_bundle_metadata(directory: Path) -> BundleMetadata:
    """Read the metadata of a bundle of format 2 or 3, which have the same keys."""
    return BundleMetadata.from_dict(json.loads((directory / METADATA_FILE).read_bytes()))


def write_bundle(
    directory: Path,
    graph: bytes,
    decoder: Decoder,
    image_size: ImageSize,
    intensity: IntensityMapping,
    fusion: FusionModel | None = None,
) -> None:
    """Write a bundle. `graph` maps a uint8 (1, height, width, 3) image to a batch of one `ModelOutput`."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / GRAPH_FILE).write_bytes(graph)
    metadata = BundleMetadata(image_size, decoder, intensity, fusion)
    (directory / METADATA_FILE).write_text(json.dumps(metadata.to_dict()), encoding="utf-8")
