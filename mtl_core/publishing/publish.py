"""Publication of an exported model: its version, its alias, its report and its scores."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from mtl_core.artifacts.disclosure import should_store_images
from mtl_core.artifacts.predictions import write_test_logits
from mtl_core.data.heic import find_first_heic_image
from mtl_core.data.hierarchy import describe_hierarchy
from mtl_core.data.items import describe_item_scores
from mtl_core.data.slices import score_split_slices
from mtl_core.evaluation.promotion import Promotion, promote_challenger
from mtl_core.experiment.fit import TrainedRun
from mtl_core.experiment.plan import Plan
from mtl_core.experiment.slices import load_reported_slice_column
from mtl_core.exporters.ensemble import ExportedModel
from mtl_core.exporters.pytorch import write_network_description
from mtl_core.inference.bundle import write_bundle
from mtl_core.inference.task import Indices
from mtl_core.publishing.custom_metrics import build_logged_metrics, estimate_custom_metrics
from mtl_core.publishing.model_card import MODEL_CARD_FILE, build_model_card
from mtl_core.publishing.report import log_report
from mtl_core.publishing.results import ModelResult
from mtl_core.reports.custom_metrics import build_metric_table
from mtl_core.reports.predictions import (
    build_out_of_fold_table,
    build_prediction_table,
    serialize_prediction_table,
)
from mtl_core.reports.schema import Report, StudySummary
from mtl_core.runtime.temporary_directory import create_temporary_directory
from mtl_core.settings.resolved import TrainingConfig
from mtl_core.tasks.scoring import build_score_metrics, is_better_than_chance
from mtl_core.tasks.slices import build_slice_metrics
from mtl_core.tracking import registry, version_tags
from mtl_core.tracking.models import Provenance, log_model
from mtl_core.tracking.runs import Run
from mtl_core.tracking.ui_links import build_links
from mtl_core.tracking.versions import Version

_MIN_TEST_ROWS = 30  # On fewer, a sound model too often fails to beat the baseline by chance.


def publish_model(
    plan: Plan,
    model: ExportedModel,
    run: Run,
    *,
    alias: str | None = None,
    study: StudySummary | None = None,
    notes: Sequence[str] = (),
    featured_run: TrainedRun | None = None,
) -> ModelResult:
    """Register the model, and log its scores and report to `run`. Repeating the call changes nothing.

    The report shows the settings and the curves of `featured_run`, or else of the first member.
    """
    dataset, settings, scored = plan.dataset, plan.settings, model.scored
    featured_run = featured_run or model.fitted.members[0].source
    notes = [*notes, *_list_caveats(plan, model)]
    if "test" in scored.logits:
        write_test_logits(model.fitted.run, dataset, scored.logits["test"])
    split = scored.reported_split
    slices = score_split_slices(
        load_reported_slice_column(plan), plan.scored_dataset, split, scored.decoder, scored.logits[split]
    )
    estimates = estimate_custom_metrics(plan, scored)
    card = build_model_card(plan, model, slices, _list_caveats(plan, model))
    version = promotion = None
    alias_notes = []
    if settings.register:
        defect = _find_defect(plan, model)
        version = _register_version(plan, model, card, alias, is_deployable=not defect)
        if defect and not version.alias:
            notes.append(f"This version has no alias: {defect}.")
        alias_notes.append(version.alias_note)
        if settings.promote and defect:
            promotion = Promotion(promoted=False, reason=f"{defect.capitalize()}.")
        elif settings.promote:
            promotion, version = promote_challenger(plan, scored, version)
            alias_notes.append(version.alias_note)
    model_uri = version.uri if version else _log_bundle(plan, model, card)
    unrelated_scores = scored.score_unrelated_rows(plan.scored_dataset)
    report = Report(
        title=plan.name,
        dataset=plan.scored_dataset,
        decoder=scored.decoder,
        logits=scored.logits,
        without_relatives=unrelated_scores,
        sources=scored.sources,
        metric_table=build_metric_table(estimates, split),
        notes=notes,
        synthetic=plan.is_synthetic,
        study=study,
        params=get_main_params(featured_run.settings.config),
        history=featured_run.history,
        best_epoch=featured_run.best_epoch,
        objective_metrics=plan.config.ranking_metrics,
        importance=plan.config.importance,
        run_id=run.id,
        model_uri=model_uri,
        include_gallery=should_store_images(settings),
        saliency_source=model.saliency_source,
    )
    log_report(run, report, slices)
    run.write_artifact(MODEL_CARD_FILE, card)
    predictions = build_prediction_table(report)
    run.write_artifact("answers.csv", serialize_prediction_table(predictions, report))
    out_of_fold = None
    if plan.folds:
        out_of_fold = build_out_of_fold_table(report, plan.folds)
        run.write_artifact("out_of_fold.csv", serialize_prediction_table(out_of_fold, report))
    metrics = build_score_metrics("final_val", scored.scores.val) | build_score_metrics(
        "test", scored.scores.test or {}
    )
    metrics |= build_slice_metrics("test" if split == "test" else "final_val", slices)
    metrics |= build_logged_metrics(estimates)
    if run.id != model.fitted.run.id:
        run.log_models_of(model.fitted.run)
    for target_run in {run.id: run, model.fitted.run.id: model.fitted.run}.values():
        target_run.log(metrics=metrics, tags={"mtl.model_uri": model_uri})
    return ModelResult(
        run_id=run.id,
        model_uri=model_uri,
        name=plan.name,
        version=version.number if version else None,
        alias=version.alias if version else None,
        promotion=promotion,
        answers=predictions,
        out_of_fold=out_of_fold,
        slices=slices,
        metrics=estimates,
        images=dataset.get_split_sizes(),
        folds=settings.folds,
        val=scored.scores.val,
        test=scored.scores.test,
        without_relatives=unrelated_scores,
        sources=scored.sources,
        required_columns=dataset.items.schema.required_columns,
        hierarchy=describe_hierarchy(scored.decoder.hierarchy_edges, scored.decoder.tasks),
        synthetic=plan.is_synthetic,
        notes=list(dataset.notes),
        caveats=[*notes, *filter(None, dict.fromkeys(alias_notes))],
        example_image=dataset.images[dataset.get_split_rows("val")[0]].name,
        links=build_links(run),
    )


def get_main_params(config: TrainingConfig) -> dict[str, Any]:
    return {"lr": config.lr} | {f"weight.{task}": weight for task, weight in config.loss_weights.items()}


def _find_defect(plan: Plan, model: ExportedModel) -> str | None:
    """Return the reason why the model must not be deployed, if there is one."""
    for member in model.fitted.members:
        if member.source.is_timed_out and len(member.source.history) <= max(member.config.epochs / 2, 1):
            return "the timeout stopped its training before it was half done"
    for split, graded in model.scored.graded.items():
        if split == "test" and len(model.scored.logits[split]) < _MIN_TEST_ROWS:
            continue
        if graded and not is_better_than_chance(graded, plan.config.ranking_metrics):
            split_name = "validation" if split == "val" else split
            return f"on the {split_name} split, it is no better than guessing at any task"
    return None


def _list_caveats(plan: Plan, model: ExportedModel) -> list[str]:
    fitted, caveats = model.fitted, describe_item_scores(plan.dataset.items.schema)
    if (member := fitted.members[0]).source.is_pruned:
        caveats.append(
            f"This trial was pruned after {len(member.source.history)} of its {member.config.epochs} epochs."
        )
    if plan.config.folds > 1:
        caveats.append(
            f"Validation figures are out-of-fold answers, in {plan.config.folds} folds of the "
            f"{len(fitted.val_rows):,} rows outside the test split. The model then trained on all of those."
        )
    elif len(fitted.train_rows) > len(plan.dataset.get_split_rows("train")):
        caveats.append(
            "The model was refitted on train + validation. Its validation figures are from before that."
        )
    return caveats


def _register_version(
    plan: Plan, model: ExportedModel, card: str, alias: str | None, is_deployable: bool
) -> Version:
    if alias is None and (version := registry.find_version(plan.name, model.fitted.run.id)):
        return version
    scores = model.scored.scores
    return registry.register_model(
        _log_bundle(plan, model, card),
        name=plan.name,
        run_id=model.fitted.run.id,
        tasks=plan.dataset.tasks,
        scores=asdict(scores),
        description=card,
        score_tags=version_tags.build_score_tags(scores.val, scores.test),
        alias=alias,
        deployable=is_deployable,
        synthetic=plan.is_synthetic,
    )


def _log_bundle(plan: Plan, model: ExportedModel, card: str) -> str:
    dataset, fitted = plan.dataset, model.fitted

    def list_digests(rows: Indices) -> list[str]:
        return sorted({dataset.images[row].digest for row in rows})

    provenance = Provenance(
        train_digests=list_digests(fitted.train_rows),
        validation_digests=list_digests(fitted.val_rows),
        test_digests=list_digests(dataset.get_split_rows("test")),
        label_names=plan.settings.label_names,
        group_columns=list(dataset.grouped_by),
        has_heic_images=bool(
            find_first_heic_image(dataset.images[row] for row in {*fitted.train_rows, *fitted.val_rows})
        ),
    )
    with create_temporary_directory() as bundle:
        write_bundle(
            bundle,
            model.graph,
            model.scored.decoder,
            fitted.configs[0].trunk.image_size,
            dataset.intensity,
            model.scored.fusion,
        )
        write_network_description(bundle, plan.settings, model.backbone, fitted)
        (bundle / MODEL_CARD_FILE).write_text(card, encoding="utf-8")
        return log_model(fitted.run.id, bundle, provenance)
