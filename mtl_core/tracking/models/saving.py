"""Packaging a bundle and the inference code as a pyfunc model, and logging it to a run."""

import base64
import importlib
import io
import json
import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import mlflow
import numpy as np
import pandas as pd
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import Array
from mlflow.utils import environment
from PIL import Image

from mtl_core import inference
from mtl_core.data.heic import get_heic_requirement
from mtl_core.errors import StoreError
from mtl_core.inference.bundle import MODEL_FORMAT_VERSION, read_bundle_metadata
from mtl_core.inference.classifier import ModelOutput, build_prediction_table
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.inputs import IMAGE_COLUMN
from mtl_core.inference.intensity import IntensityMapping
from mtl_core.runtime.temporary_directory import create_temporary_directory
from mtl_core.tracking.artifact_store import transfer_artifacts
from mtl_core.tracking.models.formats import FORMAT_METADATA_KEY
from mtl_core.tracking.models.provenance import PROVENANCE_FILE, Provenance
from mtl_core.tracking.runs import get_study_run_id
from mtl_core.tracking.store import send_request, send_with_retries
from mtl_core.tracking.verbosity import silence_mlflow

ROOT_RUN_TAG = "mtl.family"  # the ID of the study that the model's run belongs to, or of that run itself

_MODULES_BY_DISTRIBUTION = {
    "mlflow-skinny": "mlflow",
    "numpy": "numpy",
    "onnxruntime": "onnxruntime",
    "pandas": "pandas",
    "pillow": "PIL",
}
_PYFUNC_FILE = "pyfunc.py"


def log_model(run_id: str, bundle_directory: Path, provenance: Provenance) -> str:
    """Log the bundle as the run's model, unless the run already has one, and return the model's URI.

    Models that a killed process left pending, in this run or another trial of its study, are marked failed.
    """
    with create_temporary_directory() as staging_directory, silence_mlflow():
        # Saved outside the store request, which would report any exception as a failure of the store.
        mlmodel, model_directory = _save_model(staging_directory, run_id, bundle_directory, provenance)
        return send_with_retries(lambda: _upload_model(run_id, mlmodel, model_directory))


def _upload_model(run_id: str, mlmodel: Model, model_directory: Path) -> str:
    """Use the client: the fluent `log_model` stores local paths in the model and leaves global state."""
    client = mlflow.MlflowClient()
    run = client.get_run(run_id)
    experiment_id, root_run_id = run.info.experiment_id, get_study_run_id(run_id, run.data.tags)
    existing_models = client.search_logged_models([experiment_id], f"tags.`{ROOT_RUN_TAG}` = '{root_run_id}'")
    for model in existing_models:
        if model.status == "PENDING":
            client.finalize_logged_model(model.model_id, "FAILED")
    for model in existing_models:
        if model.status == "READY" and model.source_run_id == run_id:
            return f"models:/{model.model_id}"

    tags = {ROOT_RUN_TAG: root_run_id}
    model = client.create_logged_model(experiment_id, "model", run_id, tags, run.data.params)
    model_id = model.model_id
    try:
        mlmodel.model_id = mlmodel.model_uuid = model_id
        mlmodel.save(str(model_directory / "MLmodel"))
        transfer_artifacts(
            model.artifact_location, lambda: client.log_model_artifacts(model_id, str(model_directory))
        )
        client.log_outputs(run_id, [mlflow.entities.LoggedModelOutput(model_id, step=0)])
    except BaseException:
        with suppress(StoreError):
            send_request(lambda: client.finalize_logged_model(model_id, "FAILED"))
        raise
    client.finalize_logged_model(model_id, "READY")
    return f"models:/{model_id}"


def _save_model(
    staging_directory: Path, run_id: str, bundle_directory: Path, provenance: Provenance
) -> tuple[Model, Path]:
    """Write the model's directory. Return it with its MLmodel, which must be saved again with a model ID."""
    package_directory, model_directory = Path(inference.__file__).parent, staging_directory / "model"
    # MLflow keeps the names of artifact directories, so both are copied to the names that loading expects.
    code_copy = shutil.copytree(
        package_directory,
        staging_directory / "inference",
        ignore=shutil.ignore_patterns("__pycache__", _PYFUNC_FILE),
    )
    bundle_copy = shutil.copytree(bundle_directory, staging_directory / "bundle")
    metadata = read_bundle_metadata(bundle_directory)
    required_columns = metadata.fusion.schema.required_columns if metadata.fusion else []
    mlmodel = Model(run_id=run_id)
    with (
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),  # from MLflow's use of pandas
        # The pins are the installed versions. To confirm that, MLflow would stat every installed file.
        patch.object(environment, "warn_dependency_requirement_mismatches", create=True),
    ):
        mlflow.pyfunc.save_model(
            str(model_directory),
            mlflow_model=mlmodel,
            python_model=package_directory / _PYFUNC_FILE,
            artifacts={"bundle": str(bundle_copy), "inference": str(code_copy)},
            signature=_build_signature(metadata.decoder),
            input_example=_build_input_example(metadata.intensity).assign(
                **dict.fromkeys(required_columns, "")
            ),
            model_config={"image_root": "", "device": "cpu"},
            metadata={FORMAT_METADATA_KEY: MODEL_FORMAT_VERSION},
            pip_requirements=_pin_requirements()
            + ([get_heic_requirement()] if provenance.has_heic_images else []),
            uv_project_path=staging_directory,  # The default would ship the working directory's uv files.
        )
    # MLflow records absolute local paths.
    flavor = mlmodel.flavors["python_function"]
    flavor["model_code_path"] = _PYFUNC_FILE
    for artifact in flavor["artifacts"].values():
        artifact["uri"] = artifact["path"] = Path(artifact["path"]).as_posix()
    (model_directory / PROVENANCE_FILE).write_text(json.dumps(provenance.to_dict()), encoding="ascii")
    return mlmodel, model_directory


def _pin_requirements() -> list[str]:
    """Pin each module's version. Its installed distribution may have another name, like `onnxruntime-gpu`."""
    return [
        f"{distribution}=={importlib.import_module(module).__version__.partition('+')[0]}"
        for distribution, module in _MODULES_BY_DISTRIBUTION.items()
    ]


def _build_signature(decoder: Decoder) -> ModelSignature:
    """Declare the parameters and the default output columns.

    An input schema would admit only one input form, and Spark would require every optional output column.
    """
    dummy_output = ModelOutput(np.zeros(sum(decoder.output_widths), np.float32), 0.0, np.zeros(0, np.float32))
    (row,) = build_prediction_table(decoder, [dummy_output]).to_dict("records")
    column_types: dict[type, DataType | Array] = {
        str: DataType.string,
        float: DataType.double,
        bool: DataType.boolean,
        list: Array(DataType.string),
    }
    columns: list[ColSpec | TensorSpec] = [
        ColSpec(column_types[type(value)], str(name)) for name, value in row.items()
    ]
    params = [
        ParamSpec("top_k", "long", 0),
        ParamSpec("probabilities", "boolean", False),
        ParamSpec("target_accuracy", "double", 0.0),
        ParamSpec("embedding", "boolean", False),
        ParamSpec("frozen_embedding", "boolean", False),
    ]
    return ModelSignature(outputs=Schema(columns), params=ParamSchema(params))


def _build_input_example(intensity: IntensityMapping) -> pd.DataFrame:
    """Return a synthetic gradient at a bit depth that the model accepts. No user image may enter a model."""
    stream = io.BytesIO()
    if intensity.fitted_range and not intensity.accepts_eight_bit:
        values = np.linspace(
            intensity.fitted_range.black, intensity.fitted_range.white, 256, dtype=np.float32
        )
        Image.fromarray(values.reshape(16, 16)).save(stream, "TIFF")
    else:
        gradient = Image.linear_gradient("L").resize((16, 16))
        Image.merge("RGB", (gradient, gradient.rotate(90), gradient.rotate(180))).save(stream, "PNG")
    return pd.DataFrame({IMAGE_COLUMN: [base64.b64encode(stream.getvalue()).decode()]})
