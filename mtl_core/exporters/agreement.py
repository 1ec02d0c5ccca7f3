"""The agreement of an export in another precision with the model that was scored, on its test rows."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import pandas as pd

from mtl_core.artifacts.dataset import locate_images, read_splits_table
from mtl_core.artifacts.predictions import load_or_compute_logits
from mtl_core.data.image_ref import ImageRef
from mtl_core.errors import MtlError
from mtl_core.inference.images import ImageError, load_pixels
from mtl_core.inference.session import OnnxSession
from mtl_core.runtime import progress
from mtl_core.tracking import store
from mtl_core.tracking.models import LoadedModel
from mtl_core.tracking.runs import Run

_MAX_ROWS = 1000


@dataclass(frozen=True)
class Agreement:
    """A comparison of two models' predictions. It is unmeasured if `images` is 0."""

    images: int
    equal_fraction: dict[str, float]  # by task, for labels and sets
    mean_absolute_difference: dict[str, float]  # by task, for numbers

    def describe_tasks(self) -> dict[str, str]:
        return {name: f"{value:.1%} of predictions equal" for name, value in self.equal_fraction.items()} | {
            name: f"mean absolute difference {value:.3g}"
            for name, value in self.mean_absolute_difference.items()
        }


def measure_agreement(model: LoadedModel, network: onnx.ModelProto) -> Agreement:
    """Compare `network`, whose first output is logits, with `model` on a sample of the model's test rows."""
    agreement = Agreement(0, {}, {})
    try:
        if not (images := _find_test_images(model)):
            return agreement
        expected_logits = load_or_compute_logits(model, images, "Running the scored model")
        outputs = OnnxSession(network.SerializeToString()).map(
            lambda image: [load_pixels(image.read_bytes(), model.image_size, model.intensity)[None]], images
        )
        logits = [row[0] for row in progress.track_progress(outputs, "Measuring agreement", len(images))]
    except MtlError, ImageError:  # The model's run or its images are on another machine, or have changed.
        return agreement
    expected, actual = map(model.decoder.decode, (expected_logits, np.concatenate(logits)))
    for name in (task.name for task in model.tasks):
        if pd.api.types.is_float_dtype(expected[name]):
            agreement.mean_absolute_difference[name] = float((actual[name] - expected[name]).abs().mean())
        else:
            agreement.equal_fraction[name] = float((actual[name] == expected[name]).mean())
    return replace(agreement, images=len(images))


def _find_test_images(model: LoadedModel) -> list[ImageRef]:
    store.prepare_store(must_exist=True, read_only=True)
    run = Run.open(model.run_id).get_study_run()
    dataset = read_splits_table(run)
    rows = np.random.default_rng(0).permutation(dataset.get_split_rows("test"))[:_MAX_ROWS]
    if not all(Path(dataset.images[row].path).is_file() for row in rows):
        dataset = locate_images(run, dataset)
    return [dataset.images[row] for row in rows if Path(dataset.images[row].path).is_file()]
