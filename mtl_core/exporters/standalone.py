"""The standalone export, which needs only ONNX Runtime: the graph, its labels, a README and a web page."""

import json
from dataclasses import asdict, dataclass
from importlib.resources import files
from typing import Any

import onnx
from jinja2 import Environment, PackageLoader, StrictUndefined

from mtl_core import inference
from mtl_core.exporters.agreement import Agreement
from mtl_core.exporters.fusion_nodes import describe_fusion_inputs
from mtl_core.exporters.precision import BatchNetwork
from mtl_core.exporters.task_outputs import add_task_outputs
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.fusion import FusionModel
from mtl_core.inference.graphs.builder import get_static_shape
from mtl_core.inference.intensity import IntensityMapping
from mtl_core.tasks import get_onnx_exporter
from mtl_core.version import VERSION

GRAPH_FILE = "model.onnx"
LABELS_FILE = "labels.json"
README_FILE = "README.md"
PAGE_FILE = "classify.html"
# The pyfunc's image decoding, which the README's script imports.
_PREPROCESSING_FILES = {
    f"mtl_preprocessing/{module}.py": f"{module}.py"
    for module in ("heic", "images", "intensity", "levels", "pixel_limits", "resources")
}
EXPORT_FILES = (GRAPH_FILE, LABELS_FILE, README_FILE, PAGE_FILE, *_PREPROCESSING_FILES)

WEB_RUNTIME_REQUIREMENT = "onnxruntime-web@1.31"


@dataclass(frozen=True)
class StandaloneExport:
    """The content of an export, and the names in its graph's interface."""

    contents: dict[str, bytes]  # by relative path
    input_name: str
    output_names: list[str]


def build_standalone_export(
    network: BatchNetwork,
    decoder: Decoder,
    intensity: IntensityMapping,
    agreement: Agreement | None = None,
    fusion: FusionModel | None = None,
) -> StandaloneExport:
    """Build the export in memory. The graph of `network` is modified."""
    model = network.model
    task_outputs = add_task_outputs(model, decoder, fusion)
    graph_input = model.graph.input[0]
    output_names = [output.name for output in model.graph.output]
    interface = {
        "input": _describe_input(graph_input, intensity),
        **(describe_fusion_inputs(fusion, decoder) if fusion else {}),
        "intensity": intensity.to_dict(),
        "tasks": [
            {"name": task.name, "kind": task.type_name, "outputs": task_outputs[task.name]}
            | get_onnx_exporter(task).get_metadata(task, decoder.calibrations.get(task.name, {}))
            for task in decoder.tasks
        ],
        "other_outputs": output_names[sum(map(len, task_outputs.values())) :],
        "precision": network.precision,
        "scored_precision": network.scored_precision,
        "agreement": agreement and (asdict(agreement) if agreement.images else "unmeasured"),
    }
    labels_json = json.dumps(interface, indent=2)  # ASCII, so that any default encoding reads it correctly
    onnx.helper.set_model_props(model, {"labels": labels_json})
    model.producer_name, model.producer_version = "mtl-core", VERSION
    template_values = interface | {
        "agreement": agreement,
        "has_fusion": fusion is not None,
        "intensity": intensity,
        "loop_reason": network.loop_reason,
        "output_widths": decoder.output_widths,
        "exporters": {task.type_name: get_onnx_exporter(task) for task in decoder.tasks},
        "web_runtime": WEB_RUNTIME_REQUIREMENT,
    }
    contents = {
        GRAPH_FILE: model.SerializeToString(),
        LABELS_FILE: f"{labels_json}\n".encode(),
        README_FILE: _render_template("standalone_readme.md", template_values),
        # The page has no fields for an item's inputs.
        **({} if fusion else {PAGE_FILE: _render_template(PAGE_FILE, template_values)}),
    } | {path: (files(inference) / source).read_bytes() for path, source in _PREPROCESSING_FILES.items()}
    return StandaloneExport(contents, graph_input.name, output_names)


def _describe_input(graph_input: onnx.ValueInfoProto, intensity: IntensityMapping) -> dict[str, Any]:
    _, height, width, _ = get_static_shape(graph_input)
    description = {"name": graph_input.name, "height": height, "width": width}
    if intensity.fitted_range:
        description |= {"black": intensity.fitted_range.black, "white": intensity.fitted_range.white}
    return description


def _render_template(name: str, values: dict[str, Any]) -> bytes:
    """Render without escaping. The README quotes task names in code blocks, and the page fetches them."""
    environment = Environment(
        loader=PackageLoader(__name__.rpartition(".")[0]),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quote"] = lambda text: json.dumps(text, ensure_ascii=not text.isprintable())
    return environment.get_template(name).render(values).encode()
