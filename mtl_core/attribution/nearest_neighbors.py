"""Search for the training images nearest to a query, by cosine similarity of a model's features."""

import hashlib
import re
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from itertools import takewhile
from pathlib import Path

import numpy as np
import onnx

from mtl_core.attribution.saliency import Pixels
from mtl_core.errors import StoreError
from mtl_core.features import segments
from mtl_core.features.view import ImageView
from mtl_core.inference.images import ImageError, ImageSize
from mtl_core.inference.session import OnnxSession
from mtl_core.inference.task import Floats, Indices
from mtl_core.runtime import progress
from mtl_core.storage.cache import Lease, ensure_cache_space, get_trunk_directory, translate_cache_errors

_EMBEDDING_OUTPUT = "unit_embedding"
_EXTRA_CANDIDATES = 20
_MAX_EXTRACTED_IMAGES = 3000  # on a cache miss; one or two minutes on one core
# Relative to the features' spread across images. Different processors round differently.
_FEATURE_MATCH_TOLERANCE = 0.1


class NearestNeighborIndex:
    """An index of training images. A model stores no features, so they are read from the feature cache.

    Features that the cache lacks are extracted and added to it.
    """

    def __init__(self, onnx_path: Path, image_size: ImageSize, views: Sequence[ImageView]) -> None:
        model_bytes = onnx_path.read_bytes()
        model = onnx.load_from_string(model_bytes)
        value_name, self._feature_name = _select_feature(model.graph)
        self._session = _create_feature_session(model, value_name)
        self._image_size = image_size
        self._views = views
        model_directory = get_trunk_directory(f"model-{hashlib.sha256(model_bytes).hexdigest()[:20]}")
        with closing(Lease()) as lease, translate_cache_errors():
            self._view_indices, features = self._load_features(model_directory, lease)
        # The mean dominates every feature vector, so without centering all similarities would be near 1.
        self._mean = features.mean(axis=0) if len(features) else 0
        self._unit_features = _normalize(features - self._mean)

    @property
    def image_count(self) -> int:
        """The number of views whose features are available."""
        return len(self._view_indices)

    def find_candidates(self, pixels: Pixels, count: int) -> list[tuple[ImageView, float]]:
        """Return the nearest views with their cosine similarities, nearest first.

        There are more than `count` if possible, so that the caller can skip unreadable ones.
        """
        if not self.image_count:
            return []
        feature, *embeddings = (output.ravel() for output in self._session.run(pixels[None]))
        cosines = self._unit_features @ _normalize(feature - self._mean)
        top_rows = np.argsort(-cosines, kind="stable")[: count + _EXTRA_CANDIDATES]
        if embeddings:  # Rerank: the embedding is trained on the tasks, and the trunk's features aren't.
            candidates = self._extract_features(self._view_indices[top_rows])
            similarities = {index: float(outputs[1] @ embeddings[0]) for index, outputs in candidates}
        else:
            similarities = {int(self._view_indices[row]): float(cosines[row]) for row in top_rows}
        ranked_indices = sorted(similarities, key=lambda index: -similarities[index])
        return [(self._views[index], similarities[index]) for index in ranked_indices]

    def _load_features(self, model_directory: Path, lease: Lease) -> tuple[Indices, Floats]:
        """Return the indices of the views whose features are available, and those features."""
        all_indices, keys = np.arange(len(self._views)), [view.cache_key for view in self._views]
        with closing(self._extract_features(all_indices)) as extracted:
            if (first_readable := next(extracted, None)) is None:
                return all_indices[:0], np.zeros((0, 1))
        probe_index, (probe_feature, *_) = first_readable

        def read_cached_features(directory: Path) -> dict[int, Floats]:
            lease.acquire([directory])
            reader = segments.SegmentReader(directory, self._feature_name, keys, probe_feature)
            indices = np.setdiff1d(all_indices, reader.find_missing(all_indices))
            return dict(zip(indices.tolist(), reader.gather(indices), strict=True)) if len(indices) else {}

        # A trunk's directory is keyed by its backbone's weights, which a model doesn't identify. So a
        # directory is accepted if it holds the same features for the probe image.
        features: dict[int, Floats] = {}
        index_files = model_directory.parent.glob(f"*/{self._feature_name}.*.index")
        for directory in sorted({path.parent for path in index_files}):
            if probe_index in (cached := read_cached_features(directory)):
                spread = np.sqrt(np.var(list(cached.values()), axis=0).sum())
                distance = np.linalg.norm(cached[probe_index] - probe_feature)
                if directory == model_directory or distance <= _FEATURE_MATCH_TOLERANCE * spread:
                    features |= cached

        extractable_indices = all_indices[probe_index:][:_MAX_EXTRACTED_IMAGES].tolist()
        if missing_indices := [index for index in extractable_indices if index not in features]:
            ensure_cache_space(len(missing_indices) * probe_feature.nbytes, "pass --neighbours 0")
            lease.acquire([model_directory])
            self._cache_features(model_directory, missing_indices)
            features |= read_cached_features(model_directory)
        return np.array(sorted(features)), np.array([features[index] for index in sorted(features)])

    def _cache_features(self, directory: Path, indices: list[int]) -> None:
        extracted = self._extract_features(np.array(indices))
        batches = (([self._views[index].cache_key], [outputs[0][None]]) for index, outputs in extracted)
        writes = segments.write_segments(directory, [self._feature_name], batches)
        for _ in progress.track_progress(writes, "Reading the training images", len(indices)):
            pass

    def _extract_features(self, indices: Indices) -> Generator[tuple[int, list[Floats]]]:
        """Yield each view's index and flattened outputs, skipping files deleted or changed since training."""

        def load_inputs(view: ImageView) -> list[Pixels]:
            return [view.load_pixels(self._image_size)[None]]

        with closing(self._session.submit(load_inputs, (self._views[index] for index in indices))) as futures:
            for index, future in zip(indices.tolist(), futures, strict=True):
                with suppress(StoreError, ImageError):
                    yield index, [output.ravel().copy() for output in future.result()]


def _select_feature(graph: onnx.GraphProto) -> tuple[str, str]:
    """Return the name of the graph value to index, and its name in the feature cache.

    At a cached depth, that is the trunk's deepest class token or its pooled features, which training has
    cached. Otherwise it is the model's embedding or, in format 1, the input of the last head.
    """
    nodes = list(takewhile(lambda node: "logits" not in node.input, graph.node))
    input_names = {name for node in nodes for name in node.input}
    if depths := [int(match[1]) for name in input_names if (match := re.fullmatch(r"token_(\d+)", name))]:
        return (f"token_{max(depths)}",) * 2
    if "embedding" in input_names:
        return "embedding", "embedding"
    if any(output.name == _EMBEDDING_OUTPUT for output in graph.output):
        return _EMBEDDING_OUTPUT, _EMBEDDING_OUTPUT
    return next((node.input[0] for node in reversed(nodes) if node.op_type == "Gemm"), "logits"), "head_input"


def _create_feature_session(model: onnx.ModelProto, value_name: str) -> OnnxSession:
    """Replace the outputs of `model` with `value_name` and, if that is another value, the embedding."""
    embedding_names = [output.name for output in model.graph.output if output.name == _EMBEDDING_OUTPUT]
    output_names = dict.fromkeys([value_name, *embedding_names])
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, output_names))
    return OnnxSession(model.SerializeToString())


def _normalize(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12))
