"""One adapter for each model format, which gives its shipped code and its files the current interface.

The `_Format1*` and `_Format2*` protocols describe source code inside released models. Never rename their
members.
"""

import json
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mtl_core.data.heic_format1 import patch_format1_heic_import
from mtl_core.errors import MtlError
from mtl_core.inference import classifier as installed_code
from mtl_core.inference.bundle import METADATA_FILE, BundleMetadata, read_bundle_metadata
from mtl_core.inference.classifier import Classifier, Logits, ModelOutput, OutputStream
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.hierarchy import HierarchyEdge
from mtl_core.inference.intensity import UNCHECKED
from mtl_core.inference.pyfunc import import_shipped_classifier
from mtl_core.inference.task import Task
from mtl_core.tracking.models.provenance import Provenance

FORMAT_METADATA_KEY = "mtl_core_format"  # in the MLmodel file


class ModelAdapter(Protocol):
    """A model of any format. Predictions come from its shipped code; metadata has the installed types."""

    metadata: BundleMetadata
    has_only_logits: bool  # If so, it has no OOD score, embedding or risk-coverage curve.
    has_frozen_embedding: bool

    def iter_outputs(self, images: object) -> OutputStream:
        """Yield each image's output, or the reason that it can't be read."""
        ...

    def build_table(
        self,
        outputs: Sequence[ModelOutput],
        target_accuracy: float | None,
        embedding: bool,
        frozen_embedding: bool,
    ) -> pd.DataFrame:
        """Return one row of predictions for each output."""
        ...

    def parse_provenance(self, stored: Mapping[str, Any]) -> Provenance: ...


def load_adapter(
    format_version: int, code_directory: Path, bundle_directory: Path, device: str
) -> ModelAdapter:
    """Import a model's shipped code and load its bundle on `device`."""
    if format_version == 1 and device != "cpu":
        raise MtlError(
            f"device is {device}, but a model of format 1 runs only on a CPU. Pass --device cpu, or run the "
            "graph from `mtl export --precision fp32` on the GPU."
        )
    if format_version == 1:
        return _Format1Adapter(code_directory, bundle_directory)
    adapter_class = _Format2Adapter if format_version == 2 else _Format3Adapter
    return adapter_class(code_directory, bundle_directory, device)


def _load_classifier(module: Any, bundle_directory: Path, device: str) -> Classifier:
    try:
        classifier: Classifier = module.Classifier(bundle_directory, device=device)
    except module.DeviceError as error:
        raise MtlError(str(error)) from None
    return classifier


class _Format3Adapter:
    has_only_logits = False

    def __init__(self, code_directory: Path, bundle_directory: Path, device: str) -> None:
        self._classifier = _load_classifier(
            import_shipped_classifier(code_directory), bundle_directory, device
        )
        self.metadata = read_bundle_metadata(bundle_directory)
        self.has_frozen_embedding = not self._classifier.describe_missing_frozen_embedding()

    def iter_outputs(self, images: object) -> OutputStream:
        return self._classifier.iter_outputs(images)

    def build_table(
        self,
        outputs: Sequence[ModelOutput],
        target_accuracy: float | None,
        embedding: bool,
        frozen_embedding: bool,
    ) -> pd.DataFrame:
        return self._classifier.build_table(
            outputs, target_accuracy=target_accuracy, embedding=embedding, frozen_embedding=frozen_embedding
        )

    def parse_provenance(self, stored: Mapping[str, Any]) -> Provenance:
        return Provenance.from_dict(stored)


type _Format2Output = tuple[Logits, float, NDArray[np.float32]]


class _Format2Classifier(Protocol):
    def readings(self, images: object, /) -> Generator[_Format2Output | str]: ...

    def table(
        self, outputs: Sequence[_Format2Output], target_accuracy: float | None, embedding: bool, /
    ) -> pd.DataFrame: ...


class _Format2Module(Protocol):
    Classifier: Callable[[Path], _Format2Classifier]
    Reading: Callable[[Logits, float, NDArray[np.float32]], _Format2Output]


class _Format2Adapter:
    """Models of 0.2.0: other names in the shipped code, and subject hashes in the provenance."""

    has_only_logits = False
    has_frozen_embedding = False

    def __init__(self, code_directory: Path, bundle_directory: Path, device: str) -> None:
        # Its code has no GPU support, and the installed code reads the same bundle.
        self._gpu_classifier = (
            None if device == "cpu" else _load_classifier(installed_code, bundle_directory, device)
        )
        self._module: _Format2Module = import_shipped_classifier(code_directory)
        self._classifier: _Format2Classifier = self._module.Classifier(bundle_directory)
        self.metadata = read_bundle_metadata(bundle_directory)

    def iter_outputs(self, images: object) -> OutputStream:
        read_outputs = (
            self._gpu_classifier.iter_outputs if self._gpu_classifier else self._classifier.readings
        )
        with closing(read_outputs(images)) as outputs:
            for output in outputs:
                yield output if isinstance(output, str) else ModelOutput(*output)

    def build_table(
        self,
        outputs: Sequence[ModelOutput],
        target_accuracy: float | None,
        embedding: bool,
        frozen_embedding: bool,
    ) -> pd.DataFrame:
        shipped_outputs = [self._module.Reading(*output[:3]) for output in outputs]
        return self._classifier.table(shipped_outputs, target_accuracy, embedding)

    def parse_provenance(self, stored: Mapping[str, Any]) -> Provenance:
        return replace(
            Provenance.from_dict(stored),
            train_subjects=stored["trained_subjects"],
            validation_subjects=stored["chosen_subjects"],
        )


class _Format1Classifier(Protocol):
    def outcomes(self, images: object, /) -> Generator[Logits | str]: ...

    def answers(self, logits: Sequence[Logits], /) -> pd.DataFrame: ...


class _Format1Adapter:
    """Models of 0.1.0: multiclass tasks only, and no intensity mapping."""

    has_only_logits = True
    has_frozen_embedding = False

    def __init__(self, code_directory: Path, bundle_directory: Path) -> None:
        with patch_format1_heic_import():  # This code imports pillow-heif unconditionally.
            module = import_shipped_classifier(code_directory)
        self._classifier: _Format1Classifier = module.Classifier(bundle_directory)
        self.metadata = self._parse_metadata(json.loads((bundle_directory / METADATA_FILE).read_bytes()))

    def iter_outputs(self, images: object) -> OutputStream:
        with closing(self._classifier.outcomes(images)) as outputs:
            for output in outputs:
                yield (
                    output
                    if isinstance(output, str)
                    else ModelOutput(output, math.nan, np.empty(0, np.float32))
                )

    def build_table(
        self,
        outputs: Sequence[ModelOutput],
        target_accuracy: float | None,
        embedding: bool,
        frozen_embedding: bool,
    ) -> pd.DataFrame:
        return self._classifier.answers([output.logits for output in outputs])

    def parse_provenance(self, stored: Mapping[str, Any]) -> Provenance:
        return Provenance(stored["trained_on"], stored["chosen_on"], stored["label_names"])

    @staticmethod
    def _parse_metadata(stored: Mapping[str, Any]) -> BundleMetadata:
        decoder = stored["decoder"]
        tasks = tuple(Task(task["name"], tuple(task["labels"])) for task in decoder["tasks"])
        edges = tuple(HierarchyEdge.from_dict(edge) for edge in decoder["links"])
        temperatures = zip(tasks, decoder["temperatures"], strict=False)  # empty if uncalibrated
        calibrations = {task.name: {"temperature": temperature} for task, temperature in temperatures}
        return BundleMetadata(stored["image_size"], Decoder(tasks, edges, calibrations), UNCHECKED)
