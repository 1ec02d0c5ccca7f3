"""A model's test logits, stored with its run so that a later comparison needn't run inference again."""

from collections.abc import Sequence

import numpy as np
import safetensors.numpy

from mtl_core.artifacts.run_format import get_run_format
from mtl_core.data.dataset import Dataset
from mtl_core.data.image_ref import ImageRef
from mtl_core.data.items import EMPTY_ITEM_TABLE, ItemTable
from mtl_core.errors import MtlError
from mtl_core.inference.task import Floats
from mtl_core.runtime import progress
from mtl_core.tracking.models import LoadedModel
from mtl_core.tracking.runs import Run

_TEST_LOGITS_FILE = "test_answers.safetensors"
_TEST_LOGITS_TAG = "mtl.test_answers"


def write_test_logits(run: Run, dataset: Dataset, logits: Floats) -> None:
    """Store the exported graph's `logits` for the test split, unless the run already has them.

    A format 1 run is skipped: it also has a model with an older graph, for which they would be wrong. So is
    a model with items or inputs, whose logits depend on more than the image.
    """
    if _TEST_LOGITS_TAG in run.tags or get_run_format(run) <= 1 or dataset.items:
        return
    digest_bytes = b"".join(
        bytes.fromhex(dataset.images[row].digest) for row in dataset.get_split_rows("test")
    )
    digests = np.frombuffer(digest_bytes, np.uint8).reshape(len(logits), -1)
    tensors = {"logits": np.ascontiguousarray(logits), "sha256": digests}
    run.write_artifact(_TEST_LOGITS_FILE, safetensors.numpy.save(tensors))
    run.log(tags={_TEST_LOGITS_TAG: _TEST_LOGITS_FILE})


def load_or_compute_logits(
    model: LoadedModel, images: Sequence[ImageRef], progress_title: str, items: ItemTable = EMPTY_ITEM_TABLE
) -> Floats:
    """Return the model's logits for `images`. Inference runs only on those that have no stored logits."""
    if model.fusion:
        return model.compute_logits(progress.track_progress(images, progress_title, len(images)), items)
    logits_by_digest = _read_test_logits(model)
    if new_images := [image for image in images if image.digest not in logits_by_digest]:
        logits = model.compute_logits(progress.track_progress(new_images, progress_title, len(new_images)))
        logits_by_digest |= dict(zip((image.digest for image in new_images), logits, strict=True))
    return np.array([logits_by_digest[image.digest] for image in images])


def _read_test_logits(model: LoadedModel) -> dict[str, Floats]:
    try:
        run = Run.open(model.run_id)
        if _TEST_LOGITS_TAG not in run.tags:
            return {}
        with run.download_artifact(_TEST_LOGITS_FILE) as path:
            tensors = safetensors.numpy.load(path.read_bytes())
    except MtlError:  # The model comes from another store, or its run was deleted.
        return {}
    rows = zip(tensors["sha256"], tensors["logits"], strict=True)
    return {digest.tobytes().hex(): logits for digest, logits in rows}
