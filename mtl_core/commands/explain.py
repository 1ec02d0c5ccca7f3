"""`mtl explain`: write an HTML page of saliency maps and nearest training images."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from mtl_core.attribution.explainer import Explainer, Explanation
from mtl_core.attribution.item_session import ItemSession
from mtl_core.attribution.nearest_neighbors import NearestNeighborIndex
from mtl_core.attribution.page import render_explanations
from mtl_core.data.image_ref import ImageRef
from mtl_core.data.item_rows import ItemRows
from mtl_core.errors import MtlError, redact_credentials
from mtl_core.evaluation.overlap import get_model_files
from mtl_core.features.view import ImageView
from mtl_core.inference.classifier import ModelOutput
from mtl_core.inference.item_schema import ItemSchema
from mtl_core.inference.session import OnnxSession
from mtl_core.inference.task import Floats
from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_count
from mtl_core.runtime.result import Result
from mtl_core.settings.serving import ExplainSettings
from mtl_core.storage.output_files import check_replaceable, open_output_file
from mtl_core.tracking import store
from mtl_core.tracking.models import LoadedModel, load_model
from mtl_core.tracking.verbosity import silence_mlflow

_ITEM_NOTE = (
    "Each prediction also uses the row's inputs and the other images of its item, which are never hidden."
)
_SINGLE_IMAGE_NOTE = (
    "The model reads items or inputs, but each image was explained alone, with every input missing. For the "
    "predictions that it serves, pass a table."
)


@dataclass(frozen=True, kw_only=True)
class ExplainResult(Result):
    model_uri: str
    page: Path
    images: list[Explanation]
    notes: list[str]

    def format_summary(self) -> list[str]:
        explained = format_count(sum(1 for image in self.images if not image.error), "image")
        return [*self.notes, f"Explained {explained} in {self.page}"]


@silence_mlflow()
def run_explain(
    model_uri: str,
    images: Iterable[Path],
    settings: ExplainSettings,
    find_item_rows: Callable[[ItemSchema], ItemRows | None] = lambda _: None,
) -> ExplainResult:
    """Explain each image. An unreadable one is listed with its error; if all are, raise and write nothing.

    `find_item_rows` reads the source of `images` with a model's columns, unless it is only image files.
    """
    output_path = settings.out or Path("explanation.html").absolute()
    check_replaceable(output_path, "explain")
    if not (image_paths := list(images)):
        raise MtlError(
            "No images were found in `images`. Pass image files, or directories that contain some."
        )

    model = load_model(model_uri)
    session, notes = OnnxSession(model.graph_file), []
    explainer = _build_explainer(model, session, settings.neighbours)
    explained = map(explainer.explain, image_paths)
    if schema := model.item_schema:
        rows = find_item_rows(schema)
        notes.append(_ITEM_NOTE if rows else _SINGLE_IMAGE_NOTE)
        rows = rows or ItemRows.from_paths(image_paths, schema)
        image_paths, explainers = rows.paths, _iter_item_explainers(model, explainer, session, rows)
        explained = map(Explainer.explain, explainers, image_paths, strict=True)
    explained_images = list(progress.track_progress(explained, "Explaining", len(image_paths)))
    explanations = [explanation for explanation, _ in explained_images]
    if all(explanation.error for explanation in explanations):
        raise MtlError(
            f"No image can be read ({len(explanations):,} tried), so {output_path} was not written. "
            f"{explanations[0].path}: {explanations[0].error}."
        )

    notes += _describe_index_coverage(model, explainer.neighbor_index) if settings.neighbours else []
    is_uri = ":/" in model_uri[2:]  # The first two characters may be a Windows drive.
    title = redact_credentials(model_uri) if is_uri else Path(model_uri).name
    with open_output_file(output_path, "explain") as stream:
        stream.write(render_explanations(title, explained_images, notes))
    return ExplainResult(model_uri=model_uri, page=output_path, images=explanations, notes=notes)


def _iter_item_explainers(
    model: LoadedModel, explainer: Explainer, session: OnnxSession, rows: ItemRows
) -> Iterator[Explainer]:
    """Yield an explainer for each image, which holds its inputs and the other images of its item fixed."""
    results = enumerate(model.compute_outputs(rows.paths))
    outputs = {row: result for row, result in results if not isinstance(result, str)}
    rows_by_item = defaultdict(list)
    for row in outputs:
        rows_by_item[rows.items.item_ids[row]].append(row)

    def fuse(row: int, output: ModelOutput) -> Floats:
        other_rows = [other for other in rows_by_item[rows.items.item_ids[row]] if other != row]
        items = rows.items[np.array([row, *other_rows])]
        return next(
            iter(model.fuse_outputs([output, *(outputs[other] for other in other_rows)], items))
        ).logits

    for row in range(len(rows.paths)):
        yield replace(explainer, session=ItemSession(session, partial(fuse, row)))


def _build_explainer(model: LoadedModel, session: OnnxSession, neighbor_count: int) -> Explainer:
    training_images = _find_training_images(model) if neighbor_count else {}
    views = [
        ImageView(ImageRef(str(path), digest), intensity=model.intensity)
        for digest, (path, _) in training_images.items()
    ]
    neighbor_index = NearestNeighborIndex(model.graph_file, model.image_size, views) if views else None
    return Explainer(
        session=session,
        decoder=model.decoder,
        image_size=model.image_size,
        intensity=model.intensity,
        neighbor_index=neighbor_index,
        neighbor_count=neighbor_count,
        cells_by_digest={digest: cells for digest, (_, cells) in training_images.items()},
    )


def _find_training_images(model: LoadedModel) -> dict[str, tuple[Path, tuple[str, ...]]]:
    """Return the path and raw targets of each training image that still exists, by digest.

    They are sorted by digest, so any prefix is a random sample.
    """
    try:
        # A model directory needs no tracking store, so don't create one.
        store.prepare_store(must_exist=True, read_only=True)
    except MtlError:
        return {}
    rows = get_model_files(model)
    training_digests = sorted(rows.keys() & model.provenance.train_digests)
    return {digest: rows[digest] for digest in training_digests if rows[digest][0].is_file()}


def _describe_index_coverage(model: LoadedModel, neighbor_index: NearestNeighborIndex | None) -> list[str]:
    """Return a note if the neighbor search covers only some of the training images, or none."""
    indexed_count = neighbor_index.image_count if neighbor_index else 0
    training_count = len(model.provenance.train_digests)
    if not indexed_count:
        return [
            "No training images are shown: that needs the model's run in this store, and its images where "
            "the run read them."
        ]
    if indexed_count < training_count:
        return [
            f"The nearest training images were chosen from {indexed_count:,} of the model's "
            f"{training_count:,}."
        ]
    return []
