"""The `export` command: write a model as one ONNX file, with its labels, a README and a web page."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from mtl_core.errors import MtlError
from mtl_core.exporters.agreement import Agreement, measure_agreement
from mtl_core.exporters.precision import BatchNetwork, build_batch_network
from mtl_core.exporters.standalone import EXPORT_FILES, README_FILE, build_standalone_export
from mtl_core.runtime.formatting import format_count
from mtl_core.runtime.result import Result
from mtl_core.settings.serving import ExportSettings
from mtl_core.storage.output_files import check_replaceable, open_output_file
from mtl_core.tracking.models import load_model
from mtl_core.tracking.verbosity import silence_mlflow


@dataclass(frozen=True, kw_only=True)
class ExportResult(Result):
    model_uri: str
    folder: Path
    files: list[Path]
    input: str
    outputs: list[str]
    precision: str
    agreement: Agreement | None  # with the scored model, if its precision differs
    notes: list[str]

    def format_summary(self) -> list[str]:
        names = dict.fromkeys(file.relative_to(self.folder).parts[0] for file in self.files)
        return [
            f"Wrote {', '.join(names)} to {self.folder}",
            f"Precision: {self.precision}",
            *self.notes,
            f"Outputs: {', '.join(self.outputs)}",
            f"How to call it: {self.folder / README_FILE}",
        ]


@silence_mlflow()
def run_export(model_uri: str, settings: ExportSettings) -> ExportResult:
    """Export the model to the directory `settings.out`."""
    if (output_directory := settings.out) is None:
        raise MtlError("--out is required: pass the directory for the exported model.")
    for file_name in EXPORT_FILES:
        check_replaceable(output_directory / file_name, "export")
    if output_directory.exists() and not output_directory.is_dir():
        raise MtlError(f"--out {output_directory} is a file; expected a directory.")
    model = load_model(model_uri)
    network = build_batch_network(
        model.graph_file, None if settings.precision == "auto" else settings.precision
    )
    is_scored_precision = network.precision == network.scored_precision
    agreement = None if is_scored_precision else measure_agreement(model, network.model)
    export = build_standalone_export(network, model.decoder, model.intensity, agreement, model.fusion)
    # All files are written before any is replaced, so a full disk can't leave a mix of two models.
    with ExitStack() as stack:
        for file_name, content in export.contents.items():
            stream = stack.enter_context(open_output_file(output_directory / file_name, "export"))
            stream.write(content)
            stream.flush()
    return ExportResult(
        model_uri=model_uri,
        folder=output_directory,
        files=[output_directory / file_name for file_name in export.contents],
        input=export.input_name,
        outputs=export.output_names,
        precision=network.precision,
        agreement=agreement,
        notes=_list_notes(network, agreement),
    )


def _list_notes(network: BatchNetwork, agreement: Agreement | None) -> list[str]:
    notes = []
    if network.loop_reason:
        advice = " For a true batch, pass --precision fp32 or fp16." if network.precision == "int8" else ""
        notes.append(f"The graph is a Loop over the images: {network.loop_reason}.{advice}")
    if network.scored_precision == "int8" and network.precision != "int8":
        notes.append(
            "The trunk's weights keep their int8 rounding, so the outputs differ from `load_network`'s. "
            "For a float model throughout, train with --trunk-precision fp32."
        )
    if agreement:
        title = f"Agreement with the scored {network.scored_precision} model"
        if agreement.images:
            notes.append(f"{title}, on {format_count(agreement.images, 'test image')}:")
            notes += [f"  {name}: {text}" for name, text in agreement.describe_tasks().items()]
        else:
            notes.append(f"{title}: unmeasured, because no test image is available.")
    return notes
