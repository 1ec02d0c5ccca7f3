"""`mtl train`: one run with the user's settings, from the data to a registered model."""

from contextlib import closing
from dataclasses import replace

from mtl_core.ensemble.refit import refit_run
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.fit import fit_network
from mtl_core.experiment.lifecycle import open_training_run
from mtl_core.experiment.plan import Plan, create_plan
from mtl_core.experiment.resume import get_data_run, reopen_run
from mtl_core.experiment.workers import open_worker_pool
from mtl_core.exporters.ensemble import export_model
from mtl_core.exporters.graphs import require_exportable
from mtl_core.models.depths import DEPTHS
from mtl_core.publishing.publish import get_main_params, publish_model
from mtl_core.publishing.results import TrainResult
from mtl_core.publishing.run_summary import build_result_tags
from mtl_core.settings.commands import TrainSettings
from mtl_core.settings.loading import replace_settings
from mtl_core.tracking import store
from mtl_core.tracking.command_runs import RUN_TYPE_TAG
from mtl_core.tracking.verbosity import silence_mlflow


@silence_mlflow()
def run_train(settings: TrainSettings, resume: str | None = None) -> TrainResult:
    """Train, export and publish. Resuming a trial, or a finished run with `epochs`, starts a new run."""
    resumed_run = None
    if resume:
        has_epochs = settings.epochs is not None
        resumed_run, settings = reopen_run(resume, "train", settings)
        if resumed_run.tags.get(RUN_TYPE_TAG) == "trial" or (has_epochs and resumed_run.status == "FINISHED"):
            settings, resumed_run = replace_settings(settings, start_from=resumed_run.id), None
    store.prepare_store()
    plan, backbone = create_plan(settings, get_data_run(resumed_run))
    plan = _resolve_refit(plan)
    with (
        closing(ExperimentContext(plan, backbone)) as context,
        open_training_run("train", context, resumed_run) as training_run,
    ):
        require_exportable(context, plan.config.trunk)
        trained = fit_network(context, plan.resolved, training_run)
        with open_worker_pool(context, training_run.id) as pool:
            model = refit_run(pool, trained)
        exported = export_model(context, model)
        result, params = publish_model(plan, exported, training_run), get_main_params(plan.config)
        score = exported.scored.compute_mean_score(plan.config.importance)
        training_run.log(tags=build_result_tags(training_run, result, score, "Trained", params))
    return TrainResult(**vars(result), params=params, best_epoch=trained.best_epoch)


def _resolve_refit(plan: Plan) -> Plan:
    """Decide `refit` before the settings are logged, so that a resumed or registered run decides the same.

    By default it is off where it would double a slow training. It is also off for the stored settings of a
    trial, or of a release that never refitted, so that they repeat their run.
    """
    is_default = plan.settings.refit is None and not plan.settings.filled_in
    if not (is_default and DEPTHS[plan.config.trunk.depth].is_cached and "test" in plan.dataset.splits):
        return plan
    return replace(
        plan, resolved=replace(plan.resolved, provided=replace_settings(plan.settings, refit=True))
    )
