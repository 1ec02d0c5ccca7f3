"""The fusion stage in an exported graph, traced from the code that the pyfunc runs."""

from typing import Any

import numpy as np
import onnx
from onnx.helper import make_tensor_value_info

from mtl_core.exporters.tracing import TracedArray
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.fusion import FusionModel, Samples
from mtl_core.inference.graphs.batching import BATCH_AXIS
from mtl_core.inference.table_encoder import CategoryEncoder
from mtl_core.inference.task import make_unique_name


def describe_fusion_inputs(fusion: FusionModel, decoder: Decoder) -> dict[str, Any]:
    """Return the JSON description of the graph inputs that `add_fusion_nodes` adds."""
    description: dict[str, Any] = {}
    if item_tasks := fusion.schema.item_tasks:
        description["item"] = {"name": make_unique_name("item", decoder.tasks), "tasks": item_tasks}
    if fusion.encoders:
        columns = [
            {"name": name, "categories": encoder.categories if isinstance(encoder, CategoryEncoder) else None}
            for name, encoder in fusion.encoders.items()
        ]
        description["table"] = {"name": make_unique_name("table", decoder.tasks), "columns": columns}
    return description


def add_fusion_nodes(
    graph: onnx.GraphProto, fusion: FusionModel, decoder: Decoder, logits: TracedArray, embedding_name: str
) -> Any:
    """Add the stage's inputs to `graph`, and return the fused logits."""
    builder, description = logits.builder, describe_fusion_inputs(fusion, decoder)
    item_name, table_name = (description.get(key, {}).get("name", "") for key in ("item", "table"))
    if item_name:
        graph.input.append(make_tensor_value_info(item_name, onnx.TensorProto.INT64, [BATCH_AXIS]))
    if table_name:
        shape: list[str | int] = [BATCH_AXIS, len(fusion.encoders)]
        graph.input.append(make_tensor_value_info(table_name, onnx.TensorProto.DOUBLE, shape))
    embeddings: Any = TracedArray(
        builder, embedding_name, np.zeros((1, len(fusion.projection.matrix)), np.float32)
    )
    inputs: Any = TracedArray(builder, table_name, np.zeros((1, len(fusion.encoders))))
    item_ids = TracedArray(builder, item_name, np.zeros(1, np.int64))
    image_logits: Any = logits
    return fusion.fuse_logits(
        decoder,
        image_logits,
        embeddings,
        inputs,
        lambda variables, values: _pool_items(item_ids, variables, values),
    )


def _pool_items(item_ids: TracedArray, variables: Any, logits: Any) -> Samples:
    """Pool over the images that have each image's item, through an (images, images) mask."""
    is_same: Any = np.equal(item_ids[:, None], item_ids)
    weights = is_same.astype(np.float64)
    counts = weights @ variables[:, :1]
    mask = is_same.add_node("Unsqueeze", is_same.example[:, :, None], is_same, np.array([2], np.int64))
    return Samples(
        weights @ variables / counts,
        weights @ logits / counts,
        np.where(mask, logits, -np.inf).max(axis=1),
        counts,
    )
