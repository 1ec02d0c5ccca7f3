"""Running a bundle on a stream of images."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import batched, count, pairwise
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .bundle import FROZEN_EMBEDDING, GRAPH_FILE, NO_FROZEN_EMBEDDING_MESSAGE, read_bundle_metadata
from .cuda import DeviceError as DeviceError
from .cuda import open_session
from .decoder import Decoder
from .fusion import FusionModel, expand_mask_to_items
from .images import ImageError
from .inputs import read_input_pixels, split_images
from .item_requests import parse_item_request
from .session import Arrays
from .table_encoder import InputError as InputError
from .task import Floats, Indices, make_unique_name

_BATCH_SIZE = 256

type Logits = NDArray[np.float32]


class ModelOutput(NamedTuple):
    """The graph's outputs for one image."""

    logits: Logits
    unfamiliarity: float  # the out-of-distribution score, scaled so that its threshold is 1
    embedding: NDArray[np.float32]
    frozen_embedding: NDArray[np.float32] = np.empty(0, np.float32)  # the trunk's, which has seen no label

    @classmethod
    def from_arrays(cls, outputs: Arrays) -> Self:
        """Build from the graph's outputs without their batch axis."""
        return cls(outputs[0], outputs[1].item(), *outputs[2:])

    @property
    def unfamiliar(self) -> bool:
        """Whether the image is out of distribution. A NaN score counts as such."""
        return not self.unfamiliarity <= 1


# For each image, its output or the reason that it can't be read.
type OutputStream = Generator[ModelOutput | str, None, None]


class PredictionBatch(NamedTuple):
    """The results for consecutive images."""

    table: pd.DataFrame  # the readable images' rows, indexed by position in the batch
    errors: list[str]  # for each image, the reason that it can't be read, or ""


class Classifier:
    """A loaded bundle. It accepts every input form of `inputs`, and is immutable, so threads can share it."""

    def __init__(
        self, directory: Path, image_root: Path | None = None, threads: int | None = None, device: str = "cpu"
    ) -> None:
        self.metadata = read_bundle_metadata(directory)
        self._image_root = image_root
        self._session = open_session(directory / GRAPH_FILE, device, threads)

    def describe_missing_frozen_embedding(self) -> str:
        """Return why the model has no frozen embedding, or "" if it has one."""
        return "" if FROZEN_EMBEDDING in self._session.output_names else NO_FROZEN_EMBEDDING_MESSAGE

    def predict(
        self,
        images: object,
        top_k: int = 0,
        probabilities: bool = False,
        target_accuracy: float | None = None,
        embedding: bool = False,
        frozen_embedding: bool = False,
    ) -> pd.DataFrame:
        """Return one row of predictions for each image, with the input's index if it has one.

        Raises `ImageError` for the first image that can't be read. A model with items or inputs takes a
        table instead, returns a row for each of its rows, and raises `InputError` for an invalid column.
        """
        build_table = partial(
            self.build_table,
            top_k=top_k,
            probabilities=probabilities,
            target_accuracy=target_accuracy,
            embedding=embedding,
            frozen_embedding=frozen_embedding,
        )
        if self.metadata.fusion:
            table = self._predict_items(self.metadata.fusion, images, build_table)
        else:
            outputs = _raise_on_error(self.iter_outputs(images), count())
            tables = [batch.table for batch in iter_prediction_batches(outputs, build_table, _BATCH_SIZE)]
            table = pd.concat(tables or [build_table([])], ignore_index=True)
        return table.set_axis(images.index) if isinstance(images, pd.DataFrame | pd.Series) else table

    def iter_outputs(self, images: object) -> OutputStream:
        """Yield each image's output, or the reason that it can't be read. `images` is consumed lazily."""
        size, intensity = self.metadata.image_size, self.metadata.intensity

        def preprocess(image: object) -> list[NDArray[np.uint8]]:
            return [read_input_pixels(image, size, self._image_root, intensity)[None]]

        with closing(self._session.submit(preprocess, split_images(images))) as futures:
            for future in futures:
                try:
                    # Copied, because a view would keep ONNX Runtime's buffer alive.
                    yield ModelOutput.from_arrays([output[0].copy() for output in future.result()])
                except ImageError as error:
                    yield str(error)

    def build_table(
        self,
        outputs: Sequence[ModelOutput],
        *,
        top_k: int = 0,
        probabilities: bool = False,
        target_accuracy: float | None = None,
        embedding: bool = False,
        frozen_embedding: bool = False,
    ) -> pd.DataFrame:
        """Return one row of predictions for each output."""
        decoder = self.metadata.decoder
        return build_prediction_table(
            decoder, outputs, top_k, probabilities, target_accuracy, embedding, frozen_embedding
        )

    def describe_target_accuracy(self, target_accuracy: float) -> list[str]:
        """Return a note for each task that can't guarantee `target_accuracy`."""
        return self.metadata.decoder.describe_target_accuracy(target_accuracy)

    def _predict_items(
        self, fusion: FusionModel, table: object, build_table: Callable[[list[ModelOutput]], pd.DataFrame]
    ) -> pd.DataFrame:
        """Predict each row of a table. A row of several images has their mean logits, and the worst score."""
        request, decoder = parse_item_request(table, fusion), self.metadata.decoder
        stream = _raise_on_error(self.iter_outputs(iter(request.images)), request.rows.tolist())
        outputs = fuse_outputs(fusion, decoder, list(stream), request.inputs, request.item_ids)
        starts, row_outputs = np.unique(request.rows, return_index=True)[1], []
        for start, end in pairwise([*starts.tolist(), len(outputs)]):
            logits = np.mean([output.logits for output in outputs[start:end]], axis=0)
            least_familiar = max(outputs[start:end], key=lambda output: output.unfamiliarity)
            row_outputs.append(least_familiar._replace(logits=logits))
        return expand_review_flags(build_table(row_outputs), fusion, decoder, request.item_ids[starts])


def fuse_outputs(
    fusion: FusionModel, decoder: Decoder, outputs: Sequence[ModelOutput], inputs: Floats, item_ids: Indices
) -> list[ModelOutput]:
    """Replace the logits of each image with those of the fusion stage."""
    logits = stack_logits([output.logits for output in outputs], decoder)
    embeddings = np.array([output.frozen_embedding for output in outputs])
    fused = fusion.predict(decoder, logits, embeddings, inputs, item_ids)
    return [output._replace(logits=row) for output, row in zip(outputs, fused, strict=True)]


def expand_review_flags(
    table: pd.DataFrame, fusion: FusionModel, decoder: Decoder, item_ids: Indices
) -> pd.DataFrame:
    """Flag an item's prediction for review in all of its rows, if one of its images is unfamiliar."""
    for task in decoder.tasks:
        if (
            task.name in fusion.schema.item_tasks
            and (name := decoder.get_column_name(task, "review")) in table
        ):
            table[name] = expand_mask_to_items(table[name].to_numpy(bool), item_ids)
    return table


def iter_prediction_batches(
    outputs: OutputStream, build_table: Callable[[list[ModelOutput]], pd.DataFrame], batch_size: int
) -> Generator[PredictionBatch, None, None]:
    """Postprocess `outputs` in batches, and close the stream. The pyfunc and `mtl predict` both use this."""
    with closing(outputs):
        for batch in batched(outputs, batch_size):
            readable = {index: output for index, output in enumerate(batch) if not isinstance(output, str)}
            yield PredictionBatch(
                build_table(list(readable.values())).set_axis(list(readable)),
                [output if isinstance(output, str) else "" for output in batch],
            )


def build_prediction_table(
    decoder: Decoder,
    outputs: Sequence[ModelOutput],
    top_k: int = 0,
    probabilities: bool = False,
    target_accuracy: float | None = None,
    embedding: bool = False,
    frozen_embedding: bool = False,
) -> pd.DataFrame:
    """Return the tasks' columns, then `unfamiliar`, `unfamiliarity` and, on request, the embeddings."""
    logits = stack_logits([output.logits for output in outputs], decoder)
    is_unfamiliar = np.array([output.unfamiliar for output in outputs], bool)
    review_masks = (
        decoder.mark_for_review(logits, is_unfamiliar, target_accuracy) if target_accuracy else None
    )
    table = decoder.decode(logits, top_k, probabilities, review_masks)
    table[make_unique_name("unfamiliar", decoder.tasks)] = is_unfamiliar
    ood_scores = np.array([output.unfamiliarity for output in outputs], float)
    table[make_unique_name("unfamiliarity", decoder.tasks)] = ood_scores
    for name, is_requested in ("embedding", embedding), (FROZEN_EMBEDDING, frozen_embedding):
        if is_requested:
            vectors = [getattr(output, name).astype(float).round(7).tolist() for output in outputs]
            table[make_unique_name(name, decoder.tasks)] = pd.Series(vectors, dtype=object)
    return table


def stack_logits(rows: Sequence[Logits], decoder: Decoder) -> Logits:
    """Return the logits with shape (rows, total output width), also when `rows` is empty."""
    return np.array(rows, np.float32).reshape(-1, sum(decoder.output_widths))


def _raise_on_error(outputs: OutputStream, rows: Iterable[int]) -> Generator[ModelOutput, None, None]:
    with closing(outputs):
        for output, row in zip(outputs, rows, strict=False):
            if isinstance(output, str):
                raise ImageError(f"The image in row {row} (zero-based) can't be read: {output}.")
            yield output
