"""Loading a logged model, and running it with the code that it shipped with."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cached_property, partial
from itertools import islice, tee
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
from mlflow.models import Model
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from mtl_core.data.image_ref import ImageRef
from mtl_core.data.items import EMPTY_ITEM_TABLE, ItemTable
from mtl_core.data.staging.origins import get_source_name
from mtl_core.errors import MtlError, StoreError
from mtl_core.inference.bundle import GRAPH_FILE, MODEL_FORMAT_VERSION, NO_FROZEN_EMBEDDING_MESSAGE
from mtl_core.inference.classifier import (
    Logits,
    ModelOutput,
    PredictionBatch,
    expand_review_flags,
    fuse_outputs,
    iter_prediction_batches,
    stack_logits,
)
from mtl_core.inference.fusion import FusionModel
from mtl_core.inference.item_schema import NO_ITEMS
from mtl_core.inference.table_encoder import parse_columns
from mtl_core.inference.task import Mask, make_unique_name
from mtl_core.runtime import timeouts
from mtl_core.runtime.format_version import check_format_version
from mtl_core.runtime.temporary_directory import translate_temporary_directory_errors
from mtl_core.tracking.models.formats import FORMAT_METADATA_KEY, load_adapter
from mtl_core.tracking.models.provenance import PROVENANCE_FILE, Provenance
from mtl_core.tracking.store import format_error_cause, get_tracking_uri, prepare_store, relocate_paths
from mtl_core.tracking.verbosity import silence_mlflow

_BATCH_SIZE = 64  # small, so that `mtl predict` prints its first rows early

type _TableBuilder = Callable[[list[ModelOutput]], pd.DataFrame]


class LoadedModel:
    """A logged model of any supported format."""

    def __init__(self, directory: Path, run_id: str, format_version: int, device: str = "cpu") -> None:
        self.run_id = run_id
        self.bundle_directory = directory / "artifacts" / "bundle"
        self.graph_file = self.bundle_directory / GRAPH_FILE
        self._directory = directory
        self._format_version = format_version
        self._adapter = load_adapter(
            format_version, directory / "artifacts" / "inference", self.bundle_directory, device
        )
        self.decoder = self._adapter.metadata.decoder
        self.intensity = self._adapter.metadata.intensity
        self.image_size = self._adapter.metadata.image_size
        self.tasks = self.decoder.tasks
        self.fusion = self._adapter.metadata.fusion
        self.item_schema = self.fusion.schema if self.fusion else NO_ITEMS

    @cached_property
    def provenance(self) -> Provenance:
        return self._adapter.parse_provenance(json.loads((self._directory / PROVENANCE_FILE).read_bytes()))

    def compute_logits(self, images: Iterable[ImageRef], items: ItemTable = EMPTY_ITEM_TABLE) -> Logits:
        """Compute the (images, outputs) logits. `images` is consumed lazily, so it can report progress.

        `items` has a row for each image. Without it, the logits are those before any fusion stage.
        """
        return stack_logits([output.logits for output in self._iter_outputs(images, items)], self.decoder)

    def compute_logits_and_ood_mask(
        self, images: Iterable[ImageRef], items: ItemTable = EMPTY_ITEM_TABLE
    ) -> tuple[Logits, Mask]:
        """Compute the logits, and whether each image is out of distribution."""
        self._require_full_outputs("out-of-distribution detection")
        logits, is_unfamiliar = [], []
        for output in self._iter_outputs(images, items):
            logits.append(output.logits)
            is_unfamiliar.append(output.unfamiliar)
        return stack_logits(logits, self.decoder), np.array(is_unfamiliar, bool)

    def compute_outputs(self, paths: Iterable[Path]) -> list[ModelOutput | str]:
        """Return each file's output before any fusion stage, or the reason that it can't be read."""
        return list(self._adapter.iter_outputs(paths))

    def fuse_outputs(self, outputs: Iterable[ModelOutput], items: ItemTable) -> Iterable[ModelOutput]:
        """Apply the model's fusion stage, if it has one and `items` has rows."""
        if not (self.fusion and items):
            return outputs
        inputs = parse_columns(self.fusion.encoders, items.inputs, len(items.item_ids))
        return fuse_outputs(self.fusion, self.decoder, list(outputs), inputs, items.get_ids())

    def describe_target_accuracy(self, target_accuracy: float) -> list[str]:
        """Return a note for each task that can't guarantee `target_accuracy`."""
        self._require_full_outputs("target_accuracy")
        return self.decoder.describe_target_accuracy(target_accuracy)

    def predict(
        self,
        paths: Iterable[Path],
        target_accuracy: float | None = None,
        embedding: bool = False,
        frozen_embedding: bool = False,
        items: ItemTable = EMPTY_ITEM_TABLE,
    ) -> Iterator[pd.DataFrame]:
        """Return an iterator of tables with the columns `path`, the predictions, and `error`.

        An unreadable file's row has an error and no predictions. Unsupported options raise immediately.
        """
        if embedding or target_accuracy:
            self._require_full_outputs("embedding" if embedding else "target_accuracy")
        if frozen_embedding and not self._adapter.has_frozen_embedding:
            raise MtlError(NO_FROZEN_EMBEDDING_MESSAGE)
        build_table = partial(
            self._adapter.build_table,
            target_accuracy=target_accuracy,
            embedding=embedding,
            frozen_embedding=frozen_embedding,
        )
        if self.fusion:
            return iter([self._predict_items(self.fusion, list(paths), items, build_table)])
        return self._iter_tables(paths, build_table)

    def _predict_items(
        self, fusion: FusionModel, paths: list[Path], items: ItemTable, build_table: _TableBuilder
    ) -> pd.DataFrame:
        """Predict each item from its readable images. These may be anywhere, so there is only one batch."""
        results = self.compute_outputs(paths)
        outputs = {row: result for row, result in enumerate(results) if not isinstance(result, str)}
        items = items[np.array(list(outputs), np.int64)]
        table = build_table(list(self.fuse_outputs(outputs.values(), items)))
        table = expand_review_flags(table, fusion, self.decoder, items.get_ids()).set_axis(list(outputs))
        errors = [result if isinstance(result, str) else "" for result in results]
        return self._add_paths_and_errors(PredictionBatch(table, errors), paths)

    def _iter_tables(self, paths: Iterable[Path], build_table: _TableBuilder) -> Iterator[pd.DataFrame]:
        input_paths, row_paths = tee(paths)
        outputs = self._adapter.iter_outputs(input_paths)
        with closing(iter_prediction_batches(outputs, build_table, _BATCH_SIZE)) as batches:
            for batch in batches:
                yield self._add_paths_and_errors(batch, islice(row_paths, len(batch.errors)))

    def _add_paths_and_errors(self, batch: PredictionBatch, paths: Iterable[Path]) -> pd.DataFrame:
        table = batch.table.reindex(range(len(batch.errors)))
        for column in batch.table.select_dtypes(bool):  # An unreadable file is unfamiliar and needs review.
            table[column] = batch.table[column].reindex(table.index, fill_value=True)
        # The object dtype, because pandas' string dtype can't hold a file name that isn't valid Unicode.
        names = pd.Series([get_source_name(path) for path in paths], dtype=object)
        table.insert(0, make_unique_name("path", self.tasks), names)
        table[make_unique_name("error", self.tasks)] = batch.errors
        return table

    def _iter_outputs(self, images: Iterable[ImageRef], items: ItemTable) -> Iterable[ModelOutput]:
        return self.fuse_outputs(self._iter_image_outputs(images), items)

    def _iter_image_outputs(self, images: Iterable[ImageRef]) -> Iterator[ModelOutput]:
        input_images, row_images = tee(images)
        with closing(self._adapter.iter_outputs(image.read_bytes() for image in input_images)) as outputs:
            for image, output in zip(row_images, outputs, strict=True):
                if isinstance(output, str):
                    raise MtlError(f"{image.name} can't be read: {output}. Fix the file, or exclude it.")
                yield output

    def _require_full_outputs(self, feature: str) -> None:
        if self._adapter.has_only_logits:
            raise MtlError(
                f"This model has format {self._format_version}, from an earlier release, which doesn't "
                f"support {feature}. Train it again."
            )


@silence_mlflow()
def load_model(uri: str, device: str = "cpu") -> LoadedModel:
    """Load `models:/name@alias`, `models:/name/3`, any other MLflow model URI, or a model directory.

    The device `auto` is the CPU, on which the model was scored.
    """
    device = "cpu" if device == "auto" else device
    if uri.startswith(("models:", "runs:")):
        # Otherwise MLflow would create an empty database, only to find no model in it.
        prepare_store(must_exist=True, read_only=True)
    with translate_temporary_directory_errors():
        download_directory = Path(tempfile.mkdtemp(prefix="mtl-model-"))
    try:
        model = _load_directory(uri, _fetch_model(uri, download_directory), device)
    except BaseException:
        shutil.rmtree(download_directory, ignore_errors=True)
        raise
    weakref.finalize(model, shutil.rmtree, download_directory, ignore_errors=True)
    return model


def _fetch_model(uri: str, download_directory: Path) -> Path:
    """Return the model's directory: in place if it is local, and otherwise under `download_directory`."""

    def download() -> Path:
        return Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(download_directory)))

    try:
        repository = get_artifact_repository(uri)
        repository = getattr(repository, "repo", repository)  # A models: URI wraps the actual repository.
        if isinstance(repository, LocalArtifactRepository) and not uri.startswith("runs:"):
            # Read in place, because MLflow's download would write a metadata file into the store.
            directory = Path(repository.artifact_dir)
            if uri.startswith("models:"):
                (directory,) = relocate_paths([directory])
            return directory.resolve(strict=True)
        with translate_temporary_directory_errors():
            return timeouts.call_with_timeout(download)
    except MtlError:
        raise
    except Exception as error:  # Each artifact store's library has its own exception types.
        raise StoreError(
            f"Can't load {uri}: {format_error_cause(error)}.\n"
            "Expected models:/NAME@champion, models:/NAME/VERSION or a model directory. "
            f"The tracking URI is {get_tracking_uri()}; set MLFLOW_TRACKING_URI to use another store."
        ) from None


def _load_directory(uri: str, directory: Path, device: str) -> LoadedModel:
    if not (directory / "MLmodel").is_file():
        raise MtlError(f"{uri} has no MLmodel file. Expected a model URI, such as models:/NAME@champion.")
    try:
        mlmodel = Model.load(str(directory))
        # Checked before importing anything, which would run a third-party model's code.
        format_version = (mlmodel.metadata or {}).get(FORMAT_METADATA_KEY)
        if format_version is None:
            raise MtlError(
                f"{uri} isn't an mtl-core model: its MLmodel metadata has no {FORMAT_METADATA_KEY}. "
                "Pass a model from `mtl tune` or `mtl train`."
            )
        check_format_version(uri, format_version, MODEL_FORMAT_VERSION)
        return LoadedModel(directory, mlmodel.run_id, format_version, device)
    except MtlError:
        raise
    except Exception as error:  # Corrupt YAML, JSON, Python and ONNX files each raise other types.
        raise MtlError(
            f"{uri} can't be loaded: {str(error).rstrip('.')}.\nIf its files are damaged or incomplete, copy "
            "them again, or rebuild the model with `mtl register RUN_ID`."
        ) from error
