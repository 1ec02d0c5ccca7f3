"""The champion-challenger comparison that decides whether a new model version is promoted."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mtl_core.artifacts.predictions import load_or_compute_logits
from mtl_core.data.dataset import Dataset
from mtl_core.data.image_ref import ImageRef
from mtl_core.data.item_rows import load_item_table
from mtl_core.data.items import ItemTable
from mtl_core.errors import MtlError
from mtl_core.evaluation.label_mapping import infer_label_mapping, iter_shared_cells, translate_cells
from mtl_core.evaluation.overlap import DataOverlap, find_overlap, read_model_dataset
from mtl_core.evaluation.promotion_rule import PromotionEvidence, collect_evidence, decide_promotion
from mtl_core.experiment.plan import Plan
from mtl_core.experiment.run_logging import ValidationLogits
from mtl_core.exporters.scoring import ScoredModel
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.images import read_levels
from mtl_core.inference.task import Floats, Mask, Task
from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_count, format_percent, format_percentage_points
from mtl_core.settings.data import DataSettings
from mtl_core.statistics.intervals import Gain
from mtl_core.tasks import get_task_type
from mtl_core.tasks.comparison import PairedComparison, align_outputs_with_cells
from mtl_core.tasks.scoring import Importance
from mtl_core.tracking import registry
from mtl_core.tracking.models import LoadedModel, load_model
from mtl_core.tracking.runs import Run
from mtl_core.tracking.versions import Version

_MIN_TEST_IMAGES = 10  # On fewer, the comparison is reported on the validation split.


@dataclass(frozen=True, kw_only=True)
class _Challenger:
    """The new version, and the data that it was scored on."""

    dataset: Dataset
    decoder: Decoder
    logits: Mapping[str, Floats]  # by split
    metrics: Mapping[str, str]  # the `score` setting, by task name
    importance: Importance
    settings: DataSettings


@dataclass(frozen=True, kw_only=True)
class _Champion:
    """The current champion, and its relation to the challenger's data."""

    model: LoadedModel
    tasks: Mapping[str, Task]  # by name
    dataset: Dataset | None  # of its run, if that is available
    overlap: DataOverlap
    items: ItemTable  # its own item and input columns, for the rows of the challenger's data
    label_mappings: Mapping[str, Mapping[str, str]]  # by task name, from the challenger's labels to its own


def promote_challenger(plan: Plan, model: ScoredModel, version: Version) -> tuple[Promotion, Version]:
    """Compare `model`, registered as `version`, with the champion, and move the alias if it qualifies."""
    challenger = _Challenger(
        dataset=plan.scored_dataset,
        decoder=model.decoder,
        logits=model.logits,
        metrics=plan.config.ranking_metrics,
        importance=plan.config.importance,
        settings=plan.settings,
    )
    return compare_and_promote(
        version, lambda champion: _compare_with_champion(challenger, version, champion)
    )


def compare_and_promote(
    version: Version, compare: Callable[[Version], Promotion]
) -> tuple[Promotion, Version]:
    """Promote `version` if `compare(champion)` says so. If the champion changes meanwhile, compare again."""
    while True:
        champion = registry.get_champion(version.name)
        if champion is None or champion.number == version.number:
            promotion = Promotion(promoted=True, reason="There is no other champion to beat.")
        else:
            promotion = compare(champion)
        if not promotion.promoted:
            return promotion, version
        if promoted_version := registry.replace_champion(version, expected=champion):
            return promotion, promoted_version
        progress.log_info("@champion moved during the comparison. Comparing with the new champion.")


def _read_held_out_logits(model: LoadedModel) -> dict[str, Floats]:
    """Read, by digest, a refitted model's validation logits from before the refit. Otherwise return none."""
    # With a fusion stage, the stored logits are only those of the network.
    if model.fusion or set(model.provenance.validation_digests).isdisjoint(model.provenance.train_digests):
        return {}
    try:
        logits = ValidationLogits.read(Run.open(model.run_id))
    except MtlError:  # Its run was deleted.
        return {}
    return dict(zip(logits.image_digests, logits.last_epoch, strict=True)) if logits else {}


def _compare_with_champion(challenger: _Challenger, version: Version, champion_version: Version) -> Promotion:
    """Decide on the test split. If too few of its images qualify, only report a comparison."""
    override_hint = f"To promote it all the same: mtl promote {shlex.quote(version.uri)}"
    try:
        champion = _load_champion(champion_version, challenger.dataset, challenger.settings)
        if champion.overlap.missing_fingerprint_count:
            sentences = [f"Version {champion_version.number} can't be compared.", *champion.overlap.notes]
            return Promotion(promoted=False, reason=f"{' '.join(sentences)}\n{override_hint}")
        evidence = _compare_on_test(challenger, champion)
        on_test = evidence.comparison if evidence else None
        is_decisive = on_test is not None and on_test.image_count >= _MIN_TEST_IMAGES
        on_validation = None if is_decisive else _compare_on_validation(challenger, champion)
    except MtlError as error:  # The new version is valid, so its run must not fail.
        reason = f"Version {champion_version.number} can't be scored. {error}"
        return Promotion(promoted=False, reason=f"{reason}\n{override_hint}")

    new_count, corrected_count, changed_fraction = _count_changed_rows(challenger.dataset, champion)
    if evidence and is_decisive:
        promoted, explanation = decide_promotion(
            evidence,
            changed_fraction=changed_fraction,
            attempt_count=abs(version.number - champion_version.number),
        )
        changes = f"{new_count:,} new and {format_count(corrected_count, 'corrected row')}"
        sentences = [
            f"It has {changes if changed_fraction else 'no new or corrected rows'}, and {explanation}.",
            _describe_comparison(
                evidence.comparison, champion_version, "test", "that neither trained on or was chosen by"
            ),
        ]
    else:
        promoted = False
        sentences = [f"Fewer than {_MIN_TEST_IMAGES} test images are new to both, so none decide."]
        if on_validation:
            sentences.append(
                _describe_comparison(on_validation, champion_version, "validation", "that chose it")
            )
        elif on_test:
            sentences.append(_describe_comparison(on_test, champion_version, "test", "new to both"))

    reason = " ".join([*sentences, *champion.overlap.notes])
    comparison = on_validation or on_test
    return Promotion(
        promoted=promoted,
        reason=reason if promoted else f"{reason}\n{override_hint}",
        images=comparison.image_count if comparison else 0,
        score=comparison.mean.second if comparison else None,
        champion_score=comparison.mean.first if comparison else None,
        gain=comparison.mean.gain if comparison else None,
        gains={name: result.gain for name, result in comparison.tasks.items()} if comparison else None,
        new_rows=new_count,
        corrected_rows=corrected_count,
    )


def _describe_comparison(
    comparison: PairedComparison, champion_version: Version, split: str, qualifier: str
) -> str:
    mean = comparison.mean
    return (
        f"On {format_count(comparison.image_count, f'{split} image')} {qualifier}, it scores "
        f"{format_percent(mean.second)} against version {champion_version.number}'s "
        f"{format_percent(mean.first)}: {format_percentage_points(mean.gain.value)} points (paired 95% "
        f"interval {' to '.join(map(format_percentage_points, mean.gain.interval))})."
    )


def _load_champion(version: Version, dataset: Dataset, settings: DataSettings) -> _Champion:
    model = load_model(version.uri)
    tasks, champion_dataset = {task.name: task for task in model.tasks}, read_model_dataset(model)
    return _Champion(
        model=model,
        tasks=tasks,
        dataset=champion_dataset,
        overlap=find_overlap(model, dataset),
        items=load_item_table(settings, dataset, model.item_schema),
        label_mappings={
            task.name: infer_label_mapping(task, tasks[task.name], dataset, champion_dataset)
            for task in dataset.tasks
        },
    )


def _count_changed_rows(dataset: Dataset, champion: _Champion) -> tuple[int, int, float]:
    """Count the training and validation rows that are new since the champion's run, and those corrected.

    The third value is the fraction of rows that are either. Re-saved files, augmented copies, renamed labels
    and rows that only changed splits add no information, so they count as neither.
    """
    is_counted = dataset.splits != "test"
    is_counted[list(dataset.augmented_rows)] = False
    is_new, is_corrected = ~champion.overlap.in_either, np.zeros_like(is_counted)
    if champion.dataset is not None:
        for task in dataset.tasks:
            task_type, mapping = get_task_type(task), champion.label_mappings[task.name]
            for row, new_cell, old_cell in iter_shared_cells(task, dataset, champion.dataset):
                is_new[row] = False
                is_corrected[row] |= old_cell not in (new_cell, task_type.rename_labels(new_cell, mapping))
    is_new, is_corrected = is_new[is_counted], is_corrected[is_counted]
    return int(is_new.sum()), int(is_corrected.sum()), float((is_new | is_corrected).mean())


def _compare_on_test(challenger: _Challenger, champion: _Champion) -> PromotionEvidence | None:
    overlap = champion.overlap
    is_eligible = _find_unbiased_rows(challenger.dataset, overlap.in_either, overlap.related_to_either)
    is_eligible &= ~overlap.is_unverified
    return _compare_on_split(challenger, champion, "test", is_eligible, held_out_logits={})


def _compare_on_validation(challenger: _Challenger, champion: _Champion) -> PairedComparison | None:
    overlap, held_out_logits = champion.overlap, _read_held_out_logits(champion.model)
    is_eligible = _find_unbiased_rows(challenger.dataset, overlap.in_training, overlap.related_to_training)
    is_eligible &= ~overlap.is_unverified
    is_eligible |= [image.digest in held_out_logits for image in challenger.dataset.images]
    evidence = _compare_on_split(challenger, champion, "val", is_eligible, held_out_logits)
    return evidence.comparison if evidence else None


def _find_unbiased_rows(dataset: Dataset, in_champion_data: Mask, related_to_champion_data: Mask) -> Mask:
    """Mask the rows that don't favor the champion. A row that is related to both models' data is unbiased."""
    related_to_challenger_data = np.isin(np.arange(len(in_champion_data)), dataset.train_related_rows)
    return ~np.where(related_to_challenger_data, in_champion_data, related_to_champion_data)


def _compare_on_split(
    challenger: _Challenger,
    champion: _Champion,
    split: str,
    is_eligible: Mask,
    held_out_logits: Mapping[str, Floats],
) -> PromotionEvidence | None:
    """Compare the models on the eligible rows of `split`. Returns None if none has a comparable label."""
    dataset = challenger.dataset
    split_mask = is_eligible[dataset.get_split_rows(split)]
    rows = dataset.get_split_rows(split)[split_mask]
    challenger_cells, champion_cells = {}, {}
    for task, cells in zip(dataset.tasks, dataset.get_scored_cells(rows), strict=True):
        challenger_cells[task.name], champion_cells[task.name] = translate_cells(
            cells, task, champion.tasks[task.name], champion.label_mappings[task.name]
        )
    if not any(map(any, challenger_cells.values())):
        return None
    images = [dataset.images[row] for row in rows]
    champion_logits = _predict_champion_logits(
        champion.model, dataset, images, champion.items[rows], held_out_logits
    )
    return collect_evidence(
        align_outputs_with_cells(champion.model.decoder, champion_logits, champion_cells),
        align_outputs_with_cells(challenger.decoder, challenger.logits[split][split_mask], challenger_cells),
        dataset.groups[rows],
        balanced_tasks=[
            task.name
            for task in dataset.tasks
            if get_task_type(task).is_single_label and challenger.metrics[task.name] != "accuracy"
        ],
        importance=challenger.importance,
    )


def _predict_champion_logits(
    model: LoadedModel,
    dataset: Dataset,
    images: Sequence[ImageRef],
    items: ItemTable,
    held_out_logits: Mapping[str, Floats],
) -> Floats:
    """Return the logits of `images`, from `held_out_logits` where it has the digest, or else from `model`."""
    remaining = [image for image in images if image.digest not in held_out_logits]
    if model.intensity != dataset.intensity:
        for image in remaining:
            if rejection := model.intensity.get_rejection_reason(read_levels(image.read_bytes())):
                raise MtlError(f"It refuses {image.short_name}: {rejection}.")
    predicted = load_or_compute_logits(model, remaining, "Scoring the champion", items)
    if model.fusion:  # One image may be in two items, so a digest doesn't identify a row.
        return predicted
    logits = {**held_out_logits, **dict(zip((image.digest for image in remaining), predicted, strict=True))}
    return np.array([logits[image.digest] for image in images])


@dataclass(frozen=True, kw_only=True)
class Promotion:
    promoted: bool
    reason: str
    images: int = 0  # that both models were scored on
    score: float | None = None
    champion_score: float | None = None
    gain: Gain | None = None  # over the champion
    gains: dict[str, Gain] | None = None  # by task
    new_rows: int = 0  # since the champion's run, outside the test split
    corrected_rows: int = 0
