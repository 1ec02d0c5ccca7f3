"""The coverage and the accuracy that selective prediction achieves on labeled images."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.data.image_ref import ImageRef
from mtl_core.inference.classifier import Logits
from mtl_core.inference.task import Indices
from mtl_core.runtime.formatting import format_count, format_percent
from mtl_core.tasks.scoring import align_outputs
from mtl_core.tracking.models import LoadedModel


@dataclass(frozen=True, kw_only=True)
class Unreviewed:
    """The predictions of one task that aren't flagged for review."""

    images: int  # with a label, flagged or not
    answered: float  # the coverage: the fraction that isn't flagged
    accuracy: float | None  # of the predictions that aren't flagged

    def format_summary(self, task_name: str) -> str:
        # No docstring, or the reference would list this method as public.
        accuracy_text = (
            "" if self.accuracy is None else f", and {format_percent(self.accuracy)} of those are right"
        )
        return f"{task_name}: {format_percent(self.answered)} need no review{accuracy_text}."


def predict_with_coverage(
    model: LoadedModel, dataset: Dataset, rows: Indices, images: Iterable[ImageRef], target_accuracy: float
) -> tuple[Logits, dict[str, Unreviewed], list[str]]:
    """Run `model` on the `images` of `rows`. Returns the logits, each task's coverage, and notes."""
    notes = model.describe_target_accuracy(target_accuracy)
    items = dataset.items[rows]
    logits, is_ood = model.compute_logits_and_ood_mask(images, items)
    review_masks = model.decoder.mark_for_review(logits, is_ood, target_accuracy)
    # The thresholds were fitted on the model's test split, so those images can't validate them.
    is_new = ~dataset.mask_related_rows(model.provenance.test_digests)[rows]
    if not is_new.all():
        notes.append(
            f"The stated accuracy is checked without {format_count(int((~is_new).sum()), 'image')} of the "
            "model's own test split, which set its cuts. Only new images can check it."
        )
    coverage_by_task = {}
    for labeled in align_outputs(model.decoder, logits[is_new], dataset.get_scored_targets(rows[is_new])):
        is_accepted = ~items.expand_mask(labeled.task.name, review_masks[labeled.task.name])[is_new][
            labeled.rows
        ]
        is_correct = labeled.task_type.compute_error_severity(labeled)[is_accepted] == 0
        coverage_by_task[labeled.task.name] = Unreviewed(
            images=len(is_accepted),
            answered=float(is_accepted.mean()),
            accuracy=float(np.mean(is_correct)) if len(is_correct) else None,
        )
    return logits, coverage_by_task, notes
