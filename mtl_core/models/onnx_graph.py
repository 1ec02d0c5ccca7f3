"""Pruning and composition of exported ONNX graphs, which avoids exporting again.

The names of values and initializers are part of the model format.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.compose
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from mtl_core.inference.bundle import FROZEN_EMBEDDING
from mtl_core.inference.task import Floats
from mtl_core.statistics.ood import OodDetector

_FIRST_HEAD_WEIGHT = "heads.0.branches.0.weight"


@dataclass(frozen=True)
class TailGraph:
    """One ensemble member, as the input to `build_ensemble_graph`."""

    template: bytes  # an exported network of the same architecture
    weights: Mapping[str, Tensor]
    feature_names: Sequence[str]
    ensemble_weights: Floats  # float32, one factor for each logit


def prune_trunk(trunk: bytes, output_names: Sequence[str]) -> bytes:
    """Return the subgraph of `trunk` that computes `output_names`, in that order."""
    return bytes(_load_subgraph(trunk, output_names).SerializeToString())


def build_ensemble_graph(
    members: Sequence[TailGraph],
    embedding_member_index: int,
    ood_detector: OodDetector,
    ood_feature_names: Sequence[str],
) -> bytes:
    """Build one graph from the members' features to `logits`, `unfamiliarity` and `unit_embedding`.

    The embedding is the first-branch input of the heads of `members[embedding_member_index]`. The OOD score
    uses it too, unless `ood_feature_names` names a vector, optionally followed by patches and their scales.
    Those features have seen no label, so they are then a fourth output, `frozen_embedding`.
    """
    member_models = [_instantiate_template(member, f"tail{index}/") for index, member in enumerate(members)]
    weighted_logits = [model.graph.output[0].name for model in member_models]
    ensemble, *other_models = member_models
    graph = ensemble.graph
    for model in other_models:
        input_names = {value.name for value in graph.input}
        graph.input.extend(value for value in model.graph.input if value.name not in input_names)
        graph.node.extend(model.graph.node)
        graph.initializer.extend(model.graph.initializer)
    graph.node.append(helper.make_node("Sum", weighted_logits, ["logits"]))
    graph.output[0].name = "logits"
    head_weight = f"tail{embedding_member_index}/{_FIRST_HEAD_WEIGHT}"
    embedding_name = next(node.input[0] for node in graph.node if node.input[1:2] == [head_weight])
    feature_name = _add_ood_feature(graph, *ood_feature_names) if ood_feature_names else embedding_name
    add_ood_outputs(graph, ood_detector, feature_name, embedding_name)
    if ood_feature_names:
        graph.node.append(helper.make_node("LpNormalization", [feature_name], [FROZEN_EMBEDDING]))
        graph.output.append(
            helper.make_tensor_value_info(FROZEN_EMBEDDING, onnx.TensorProto.FLOAT, [1, None])
        )
    return bytes(ensemble.SerializeToString())


def add_ood_outputs(
    graph: onnx.GraphProto, ood_detector: OodDetector, feature_name: str, embedding_name: str
) -> None:
    """Add two outputs: `unfamiliarity`, the feature's OOD score, and the L2-normalized `unit_embedding`.

    Both names refer to (1, width) values of the graph.
    """
    constants = {
        "trust/mean": ood_detector.mean,
        "trust/directions": ood_detector.principal_components,
        "trust/cut": np.array(ood_detector.threshold, np.float32),
        "trust/axes": np.array([1], np.int64),
    }
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    make_node = helper.make_node
    graph.node.extend(
        [
            make_node("LpNormalization", [feature_name], ["trust/unit"]),
            make_node("Sub", ["trust/unit", "trust/mean"], ["trust/centred"]),
            make_node("Gemm", ["trust/centred", "trust/directions"], ["trust/along"]),
            make_node("Gemm", ["trust/along", "trust/directions"], ["trust/forgiven"], transB=1),
            make_node("Sub", ["trust/centred", "trust/forgiven"], ["trust/rest"]),
            make_node("ReduceL2", ["trust/rest", "trust/axes"], ["trust/distance"]),
            make_node("Div", ["trust/distance", "trust/cut"], ["unfamiliarity"]),
            make_node("LpNormalization", [embedding_name], ["unit_embedding"]),
        ]
    )
    for name, width in ("unfamiliarity", 1), ("unit_embedding", None):
        graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, width]))


def join_graphs(trunk: bytes, ensemble: bytes) -> bytes:
    """Join the trunk, pruned to the ensemble's inputs, and the ensemble.

    The result's input is `image`, of uint8 (1, height, width, 3).
    """
    # onnx.compose.merge_models would hold several copies of the trunk's weights in memory.
    ensemble_graph = onnx.load_from_string(ensemble).graph
    model = _load_subgraph(trunk, [value.name for value in ensemble_graph.input])
    model.graph.node.extend(ensemble_graph.node)
    model.graph.initializer.extend(ensemble_graph.initializer)
    del model.graph.output[:]
    model.graph.output.extend(ensemble_graph.output)
    return bytes(model.SerializeToString())


def _add_ood_feature(
    graph: onnx.GraphProto, vector_name: str, patches_name: str | None = None, scales_name: str | None = None
) -> str:
    """Add the nodes that compute the vector that the OOD detector was fitted on, and return its name."""
    if not patches_name:
        return vector_name
    graph.initializer.append(numpy_helper.from_array(np.array([1], np.int64), "early/axes"))
    make_node = helper.make_node
    graph.node.extend(
        [
            make_node("Cast", [patches_name], ["early/patches"], to=onnx.TensorProto.FLOAT),
            make_node("ReduceMean", ["early/patches", "early/axes"], ["early/mean"], keepdims=0),
            *([make_node("Mul", ["early/mean", scales_name], ["early/scaled"])] if scales_name else []),
            make_node("LpNormalization", ["early/scaled" if scales_name else "early/mean"], ["early/patch"]),
            make_node("LpNormalization", [vector_name], ["early/vector"]),
            make_node("Concat", ["early/vector", "early/patch"], ["early/both"], axis=1),
        ]
    )
    return "early/both"


def _load_subgraph(serialized_model: bytes, output_names: Sequence[str]) -> onnx.ModelProto:
    model = onnx.load_from_string(serialized_model)
    graph = model.graph
    output_types = {value.name: value.type for value in graph.output}
    outputs = [onnx.ValueInfoProto(name=name, type=output_types[name]) for name in output_names]
    del graph.output[:]
    graph.output.extend(outputs)
    required_names = set(output_names)
    for index in reversed(range(len(graph.node))):
        if required_names.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            required_names.update(graph.node[index].input)
    for entries in (graph.initializer, graph.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name not in required_names:
                del entries[index]
    return model


def _instantiate_template(member: TailGraph, prefix: str) -> onnx.ModelProto:
    """Return the member's template with its weights, its output scaled, and internal names prefixed."""
    model = onnx.load_from_string(member.template)
    graph = model.graph
    for initializer in graph.initializer:
        if initializer.name in member.weights:
            values = member.weights[initializer.name].numpy()
            initializer.CopyFrom(numpy_helper.from_array(values, initializer.name))
    _store_matrices_as_float16(graph)
    graph.initializer.append(numpy_helper.from_array(member.ensemble_weights, "shares"))
    graph.node.append(helper.make_node("Mul", [graph.output[0].name, "shares"], ["term"]))
    graph.output[0].name = "term"
    del graph.value_info[:]
    onnx.compose.add_prefix(model, prefix, inplace=True)
    input_names = dict(zip((value.name for value in graph.input), member.feature_names, strict=True))
    for value in graph.input:
        value.name = input_names[value.name]
    _rename_node_inputs(graph.node, input_names)
    return model


def _store_matrices_as_float16(graph: onnx.GraphProto) -> None:
    """Store each matrix that float16 represents exactly, as a checkpoint's are, in float16 with a Cast."""
    cast_names = {}
    for initializer in graph.initializer:
        is_matrix = initializer.data_type == onnx.TensorProto.FLOAT and len(initializer.dims) > 1
        # The embedding is located as the other input of the node that reads the first head's weight.
        if is_matrix and initializer.name != _FIRST_HEAD_WEIGHT:
            values = torch.tensor(numpy_helper.to_array(initializer))
            if torch.equal((half_values := values.half()).float(), values):
                initializer.CopyFrom(numpy_helper.from_array(half_values.numpy(), initializer.name))
                cast_names[initializer.name] = f"{initializer.name}/wide"
    _rename_node_inputs(graph.node, cast_names)
    for name, cast_name in cast_names.items():
        graph.node.insert(0, helper.make_node("Cast", [name], [cast_name], to=onnx.TensorProto.FLOAT))


def _rename_node_inputs(nodes: Iterable[onnx.NodeProto], new_names: Mapping[str, str]) -> None:
    for node in nodes:
        node.input[:] = [new_names.get(name, name) for name in node.input]
