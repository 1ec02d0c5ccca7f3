"""The ONNX graphs of a plan's networks, exported once and cached."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from mtl_core.errors import MtlError
from mtl_core.experiment.context import ExperimentContext
from mtl_core.features.extraction import get_or_export_graph, get_trunk_graph, is_extracted_with_onnx
from mtl_core.inference.session import OnnxSession
from mtl_core.models.network import Network
from mtl_core.models.onnx_export import export_network
from mtl_core.models.partition import BackbonePartition
from mtl_core.runtime.out_of_memory import translate_memory_errors
from mtl_core.settings.resolved import TrunkSpec
from mtl_core.version import VERSION


def export_tail_template(partition: BackbonePartition, widths: Sequence[int]) -> bytes:
    """Return an untrained tail with its heads as ONNX. Tails that differ only in their start share one."""
    shape = repr([VERSION, replace(partition.spec, tail_start=0), len(partition.feature_names), widths])
    name = f"tail-{hashlib.sha256(shape.encode()).hexdigest()[:16]}"
    return get_or_export_graph(
        partition, name, lambda: export_network(Network(partition.create_tail(), widths), partition)
    )


def require_exportable(context: ExperimentContext, spec: TrunkSpec) -> None:
    """Raise before any training if ONNX Runtime can't run the backbone. The export reuses the graph."""
    partition = context.partitions.get(spec)
    if not partition.depth.is_cached:
        graph = export_tail_template(partition, context.plan.decoder.output_widths)
    elif is_extracted_with_onnx(partition, context.device):
        return  # Feature extraction runs the exported trunk.
    elif context.features.try_background_export(context.plan.settings, spec):
        return
    else:
        graph = get_trunk_graph(partition)
    try:
        with translate_memory_errors():
            OnnxSession(graph, threads=1)
    except MtlError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        cause = " ".join(str(error).split())[:300]
        raise MtlError(
            f"ONNX Runtime can't run the backbone {spec.backbone}. Choose another. ({cause})"
        ) from error
