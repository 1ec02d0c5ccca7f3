"""The ablation of a fusion model: what each source of information scores alone."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from mtl_core.inference.task import Indices
from mtl_core.statistics.intervals import Gain
from mtl_core.tasks import LabeledOutputs, Scores
from mtl_core.tasks.comparison import compare_outputs
from mtl_core.tasks.scoring import score_tasks

# The variants of a model, by the sources that they use.
ONE_IMAGE, IMAGES, TABLE, BOTH = "one_image", "images", "table", "both"


@dataclass(frozen=True)
class SourceScores:
    """The scores of a variant that uses only some sources, on the model's reported split."""

    scores: Scores  # by task
    gains: dict[str, Gain]  # by task: of the model over this variant; empty for the model itself


def score_variants(
    outputs_by_variant: Mapping[str, Sequence[LabeledOutputs]],
    groups: Indices,
    balanced_tasks: Collection[str],
) -> dict[str, SourceScores]:
    """Score each variant, and pair it with the last, which is the model. All have the same rows and tasks."""
    *_, model_outputs = outputs_by_variant.values()
    sources = {}
    for variant, outputs in outputs_by_variant.items() if model_outputs else ():
        gains = {}
        if outputs is not model_outputs:
            comparison = compare_outputs(outputs, model_outputs, groups, balanced_tasks)
            gains = {name: paired.gain for name, paired in comparison.tasks.items()}
        sources[variant] = SourceScores(score_tasks(outputs, groups), gains)
    return sources
