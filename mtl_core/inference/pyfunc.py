"""The MLflow model, logged from code, and the loader of a model's shipped code.

MLflow runs a copy of this file as a script, outside any package, so it can't use relative imports.
"""

import importlib
import importlib.util
import sys
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext


class Model(PythonModel):
    """The `python_function` flavor, which delegates to the shipped `Classifier`."""

    # MLflow would validate inputs against a type hint, and no supported hint covers all input forms.
    _skip_type_hint_validation = True

    def load_context(self, context: PythonModelContext) -> None:
        config = context.model_config or {}
        image_root = _parse_image_root(config.get("image_root"))
        module = import_shipped_classifier(Path(context.artifacts["inference"]))
        self._input_error_types = module.ImageError, module.InputError, module.DeviceError
        with self._translate_input_errors():
            self.classifier = module.Classifier(
                Path(context.artifacts["bundle"]), image_root, device=config.get("device", "cpu")
            )

    def predict(  # type: ignore[no-untyped-def]
        self, context, model_input, params: dict[str, Any] | None = None
    ) -> pd.DataFrame:
        params = params or {}
        top_k, target_accuracy = params.get("top_k", 0), params.get("target_accuracy", 0.0)
        if top_k < 0:
            raise MlflowException.invalid_parameter_value(f"top_k is {top_k}; expected 0 or more.")
        if not 0 <= target_accuracy < 1:
            raise MlflowException.invalid_parameter_value(
                f"target_accuracy is {target_accuracy}; expected a fraction in [0, 1), such as 0.95."
            )
        frozen_embedding = params.get("frozen_embedding", False)
        if frozen_embedding and (reason := self.classifier.describe_missing_frozen_embedding()):
            raise MlflowException.invalid_parameter_value(reason)
        if target_accuracy:
            for note in self.classifier.describe_target_accuracy(target_accuracy):
                warnings.warn(note, stacklevel=1)
        with self._translate_input_errors():
            table: pd.DataFrame = self.classifier.predict(
                model_input,
                top_k=top_k,
                probabilities=params.get("probabilities", False),
                target_accuracy=target_accuracy,
                embedding=params.get("embedding", False),
                frozen_embedding=frozen_embedding,
            )
        return table

    @contextmanager
    def _translate_input_errors(self) -> Iterator[None]:
        """Raise the only exception type whose message the scoring server returns, with status 400."""
        try:
            yield
        except self._input_error_types as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None


def import_shipped_classifier(package_directory: Path) -> ModuleType:
    """Import the `classifier` module from a model's copy of this package, in any format.

    The package gets a unique name, so that neither the installed code nor another model's is used.
    """
    package_name = f"mtl_inference_{uuid.uuid4().hex}"
    spec = importlib.util.spec_from_file_location(package_name, package_directory / "__init__.py")
    if spec is None or spec.loader is None:
        raise MlflowException(f"The model's code can't be imported from {package_directory}.")
    package = sys.modules[package_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return importlib.import_module(f"{package_name}.classifier")


def _parse_image_root(image_root: str | Path | None) -> Path | None:
    if not image_root:
        return None
    directory = Path(image_root).expanduser().absolute()
    if not directory.is_dir():
        raise MlflowException.invalid_parameter_value(f"image_root is {directory}; expected a directory.")
    return directory.resolve() if ".." in directory.parts else directory


if not __package__:  # run by MLflow, not imported for the loader
    set_model(Model())
