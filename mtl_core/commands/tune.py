"""`mtl tune`: a study, from the data to a registered model."""

from contextlib import closing
from dataclasses import replace
from functools import partial

from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.lifecycle import open_training_run
from mtl_core.experiment.resume import get_data_run, reopen_run
from mtl_core.experiment.workers import open_worker_pool
from mtl_core.exporters.ensemble import export_model
from mtl_core.publishing.results import TuneResult
from mtl_core.publishing.study import publish_study
from mtl_core.settings.commands import TuneSettings
from mtl_core.tracking import store
from mtl_core.tracking.verbosity import silence_mlflow
from mtl_core.tuning.backbones.stage import BackboneStage
from mtl_core.tuning.model_selection import refit_final_model, select_final_model
from mtl_core.tuning.search import build_search_space, open_study, require_shared_stores, run_search
from mtl_core.tuning.stages import compare_stages, prepare_stage_models


@silence_mlflow()
def run_tune(settings: TuneSettings, resume: str | None = None) -> TuneResult:
    """Search, select the ensemble, refit, export and publish. Each step skips what a resumed run has done."""
    resumed_run = None
    if resume:
        resumed_run, settings = reopen_run(resume, "tune", settings)
    require_shared_stores(settings)
    store.prepare_store()
    backbone_stage = BackboneStage(settings)
    plan, backbone = backbone_stage.create_plan(get_data_run(resumed_run))
    with closing(ExperimentContext(plan, backbone)) as context:
        space = build_search_space(context)
        with open_training_run("tune", context, resumed_run, partial(open_study, space)) as study_run:
            backbone_stage.log_selection(study_run)
            with open_worker_pool(context, study_run.id) as pool:
                study = open_study(space, study_run)
                results = run_search(pool, study, study_run)
                selection = select_final_model(context, study_run, results, use_ensemble=settings.blend)
                final_model = refit_final_model(pool, study_run, selection)
                stage_models = prepare_stage_models(pool, selection, final_model)
                exported = export_model(context, final_model)
                comparison = compare_stages(context, stage_models, exported)
            result = publish_study(plan, study_run, study, selection, exported, comparison)
    return replace(result, backbone_selection=backbone_stage.selection)
