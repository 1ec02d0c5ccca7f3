"""Export of trunks and networks to ONNX graphs with a batch size of 1."""

import io
import logging
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from mtl_core.errors import MtlError
from mtl_core.models.backend_flags import use_ieee_float32
from mtl_core.models.network import Network
from mtl_core.models.partition import BackbonePartition
from mtl_core.models.quantization import quantize_linear_layers
from mtl_core.runtime.out_of_memory import is_out_of_memory
from mtl_core.runtime.progress import suppress_loggers

_OPSET_VERSION = 20
_EXPORTER_LOGGERS = ("torch.onnx", "torch.export", "torch._export", "onnxscript", "onnx_ir")
_MAX_CAUSE_LENGTH = 300

_logger = logging.getLogger(__name__)
_export_lock = threading.Lock()  # Both exporters keep their state in globals.


def export_trunk(partition: BackbonePartition) -> bytes:
    """Export the trunk with all of its outputs, quantized if the partition's precision is int8."""
    model = _export_module(
        partition.trunk, [partition.example_image], ["image"], partition.trunk.output_names, optimize=True
    )
    if partition.is_int8:
        quantize_linear_layers(model.graph)
    return bytes(model.SerializeToString())


def export_network(network: Network, partition: BackbonePartition) -> bytes:
    """Export a network as a template. Initializers keep their state dict keys, so they can be replaced."""
    model = _export_module(
        network.eval(), partition.example_features, partition.feature_names, ["logits"], optimize=False
    )
    return bytes(model.SerializeToString())


def _export_module(
    module: nn.Module,
    example_inputs: Sequence[Tensor],
    input_names: Sequence[str],
    output_names: Sequence[str],
    optimize: bool,
) -> onnx.ModelProto:
    """Export with the TorchScript tracer, and fall back to the dynamo exporter.

    The tracer is much faster, but it supports fewer operators, and PyTorch may remove it.
    """
    options = {
        "input_names": input_names,
        "output_names": output_names,
        "opset_version": _OPSET_VERSION,
        "verbose": False,
    }
    with (
        _export_lock,
        use_ieee_float32(),  # torch.export raises if `fp32_precision` disagrees with the legacy TF32 flags.
        warnings.catch_warnings(action="ignore"),
        suppress_loggers(*_EXPORTER_LOGGERS),
    ):
        try:
            return _export_with_tracer(module, tuple(example_inputs), options, optimize)
        except Exception as error:  # Neither exporter has one exception class, nor has protobuf's size limit.
            _logger.debug("Tracing %s failed; falling back to dynamo.", type(module).__name__, exc_info=True)
            tracer_cause = _format_cause(error)
        try:
            return _export_with_dynamo(module, tuple(example_inputs), options, optimize)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise MtlError(
                "The backbone can't be exported to ONNX. Pass another --backbone.\n"
                f"  TorchScript tracer: {tracer_cause}\n"
                f"  Dynamo exporter: {_format_cause(error)}"
            ) from error


def _export_with_tracer(
    module: nn.Module, example_inputs: tuple[Tensor, ...], options: dict[str, Any], optimize: bool
) -> onnx.ModelProto:
    buffer: Any = io.BytesIO()
    # The tracer enables its C++ log, which prints the entire graph to standard output on failure.
    with module.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False)):
        torch.onnx.export(
            module,
            example_inputs,
            buffer,
            dynamo=False,
            do_constant_folding=optimize,
            keep_initializers_as_inputs=True,  # Otherwise initializers with equal values are deduplicated.
            **options,
        )
    model = onnx.load_from_string(buffer.getvalue())
    del model.graph.input[len(example_inputs) :]
    return model


def _export_with_dynamo(
    module: nn.Module, example_inputs: tuple[Tensor, ...], options: dict[str, Any], optimize: bool
) -> onnx.ModelProto:
    program: Any = torch.onnx.export(module, example_inputs, dynamo=True, optimize=optimize, **options)
    model: onnx.ModelProto = program.model_proto
    # The metadata contains stack traces with local paths.
    for element in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.input):
        del element.metadata_props[:]
    model.ByteSize()  # Raises above protobuf's limit of 2 GB.
    return model


def _format_cause(error: Exception) -> str:
    cause = error.__cause__ or error
    return f"{type(cause).__name__}: {' '.join(str(cause).split())[:_MAX_CAUSE_LENGTH]}"
