"""`mtl register`: any trial, ensemble or training run as a version of a model."""

from contextlib import closing

from mtl_core.artifacts.settings import read_settings
from mtl_core.ensemble.builder import ENSEMBLE_RUN_TYPE, load_ensemble
from mtl_core.ensemble.refit import refit_ensemble, refit_run, refit_sampled_trial
from mtl_core.errors import MtlError
from mtl_core.experiment import run_logging
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.fit import TrainedRun
from mtl_core.experiment.plan import create_plan
from mtl_core.experiment.workers import open_worker_pool
from mtl_core.exporters.ensemble import export_model
from mtl_core.publishing.publish import get_main_params, publish_model
from mtl_core.publishing.results import TrainResult
from mtl_core.settings.commands import LOCATION_SETTINGS, RegisterSettings, TrainSettings
from mtl_core.settings.extensions import ExtensionSettings
from mtl_core.settings.loading import replace_settings
from mtl_core.settings.resolved import StoredDefaults
from mtl_core.tracking import registry, store
from mtl_core.tracking.aliases import validate_alias
from mtl_core.tracking.command_runs import RUN_TYPE_TAG
from mtl_core.tracking.locks import mark_run_in_use
from mtl_core.tracking.runs import Run
from mtl_core.tracking.verbosity import silence_mlflow


@silence_mlflow()
def run_register(run_id: str, settings: RegisterSettings) -> TrainResult:
    """Export and publish a run's model. The run's data must still exist, to calibrate and score it.

    A study stands for its final model.
    """
    if settings.alias is not None:
        validate_alias(settings.alias)
    store.prepare_store(must_exist=True)
    source = Run.open(run_id)
    if model_run_id := source.tags.get(run_logging.BEST_RUN_TAG):
        source = Run.open(model_run_id)
    # This excludes the whole study from `mtl clean`, since a refit logs its model in another child run.
    with mark_run_in_use(source.study_run_id):
        return _publish_run(source, settings)


def _publish_run(source: Run, settings: RegisterSettings) -> TrainResult:
    source_settings, run_type = read_settings(source, TrainSettings), source.tags.get(RUN_TYPE_TAG)
    if run_type != ENSEMBLE_RUN_TYPE:
        run_logging.require_checkpoint(source)
    study_run = source.get_study_run()
    study_settings = read_settings(study_run, TrainSettings)
    plan, backbone = create_plan(_merge_settings(source_settings, study_settings, settings), study_run)
    registry.validate_model_name(plan.name, plan.dataset.tasks, plan.is_synthetic)
    with closing(ExperimentContext(plan, backbone)) as context:
        with open_worker_pool(context, source.id) as pool:
            if run_type == ENSEMBLE_RUN_TYPE:
                model = refit_ensemble(pool, load_ensemble(context, source))
            elif run_type == "trial" and StoredDefaults.from_settings(study_settings).sample:
                model = refit_sampled_trial(context, study_run, TrainedRun.load(context, source))
            else:
                model = refit_run(pool, TrainedRun.load(context, source))
        result = publish_model(plan, export_model(context, model), source, alias=settings.alias)
    member = model.members[0]
    return TrainResult(
        **vars(result), params=get_main_params(member.config), best_epoch=member.source.best_epoch
    )


def _merge_settings(source: TrainSettings, study: TrainSettings, options: RegisterSettings) -> TrainSettings:
    # A resumed study knows where its files have moved to, and whether the report may still show images.
    locations = study.model_dump(include={*LOCATION_SETTINGS, "gallery"})
    locations |= options.model_dump(include=set(LOCATION_SETTINGS), exclude_none=True)
    extensions = {key: value for key in ExtensionSettings.model_fields if (value := getattr(options, key))}
    for key, value in extensions.items():
        if value != getattr(source, key):
            stored, provided = (item.model_dump(mode="json")[key] for item in (source, options))
            raise MtlError(
                f"{key} differs from the run's: it was {stored}, and is now {provided}. Restore it."
            )
    name = options.name or source.name
    return replace_settings(
        source,
        **locations,
        **extensions,
        name=name,
        promote=options.promote,
        register=True,
        device=options.device,
    )
