"""The lifecycle of a run that trains: one process holds it, and it is never left in the RUNNING state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from mtl_core.artifacts.in_memory_tables import save_tables
from mtl_core.artifacts.settings import SETTINGS_FILE, has_plan
from mtl_core.errors import MtlError, StoreError
from mtl_core.experiment import resume, run_logging
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.extension_checks import check_extensions, format_resume_reminder
from mtl_core.experiment.run_logging import STATE_TAG
from mtl_core.experiment.slices import load_reported_slice_column
from mtl_core.runtime import progress
from mtl_core.tracking import registry, store
from mtl_core.tracking.command_runs import (
    RUN_NAME_TAG,
    RUN_TYPE_TAG,
    link_project_run,
    start_command_run,
)
from mtl_core.tracking.locks import get_run_lock_path
from mtl_core.tracking.runs import Run

_LOCK_TIMEOUT = 15  # seconds; the orphan of a killed `mlflow run` needs a moment to notice and exit
_STATUS_BY_TRIAL_STATE = {"complete": "FINISHED", "pruned": "FINISHED", "failed": "FAILED"}


@contextmanager
def open_training_run(
    command: str,
    context: ExperimentContext,
    resumed_run: Run | None,
    validate_resumed_run: Callable[[Run], object] = lambda _: None,
) -> Iterator[Run]:
    """Start a run of `mtl <command>`, or continue `resumed_run`. A refusal leaves the store unchanged."""
    plan, settings = context.plan, context.plan.settings
    if settings.register:
        registry.validate_model_name(plan.name, plan.dataset.tasks, plan.is_synthetic)
    else:
        store.require_logged_model_support()
    resume.validate_start_from(context)
    check_extensions(plan)
    load_reported_slice_column(plan)  # A column without values is refused before any training.
    run = resumed_run or start_command_run(
        command, settings.experiment, plan.name, settings.run_name, settings.tag
    )
    with _lock_run(run):
        if is_started := has_plan(run):
            resume.require_same_settings(run, context)
            validate_resumed_run(run)
        with _terminate_on_exit(run):
            run.set_status("RUNNING")
            if resumed_run and (settings.run_name or settings.tag):
                run.log(tags=settings.tag | ({RUN_NAME_TAG: settings.run_name} if settings.run_name else {}))
            save_tables(settings)
            if is_started:
                run.write_artifact(SETTINGS_FILE, plan.resolved.to_yaml())
            else:
                run.log(tags={RUN_TYPE_TAG: command})
                run_logging.log_plan(run, plan, plan.resolved)
            run.read_artifact(
                SETTINGS_FILE
            )  # A bucket may accept writes and refuse reads, which come only at the end.
            link_project_run(run)
            _terminate_children(run)
            options = settings.model_dump(include={"ray", "workers"}, exclude_none=True)
            resume_command = f"mtl {command} --resume {run.id}"
            resume_command += "".join(f" --{key} {value}" for key, value in options.items())
            progress.log_info(
                f"If this is interrupted, go on with: {resume_command}  (mlflow run: -P resume={run.id})"
                + format_resume_reminder(settings)
            )
            progress.log_info(
                f"Model: {settings.backbone} at depth {plan.config.trunk.depth}, on {context.device.type}."
            )
            try:
                yield run
            except StoreError, KeyboardInterrupt:
                progress.log_info(
                    f"The work so far is kept. Go on with: {resume_command}{format_resume_reminder(settings)}"
                )
                raise


@contextmanager
def _terminate_on_exit(run: Run) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with suppress(StoreError):
            _terminate_children(run)
            run.set_status("FAILED" if isinstance(error, Exception) else "KILLED")
        raise
    _terminate_children(run)
    run.set_status("FINISHED")


def _terminate_children(run: Run) -> None:
    for child in run.list_children():
        if child.status == "RUNNING":
            state = child.tags.get(STATE_TAG, "")
            if state == "running":
                child.log(tags={STATE_TAG: "interrupted"})
            child.set_status(_STATUS_BY_TRIAL_STATE.get(state, "KILLED"))


@contextmanager
def _lock_run(run: Run) -> Iterator[None]:
    lock = FileLock(get_run_lock_path(run.id))
    try:
        lock.acquire(timeout=_LOCK_TIMEOUT)
    except Timeout:
        raise MtlError(
            f"Run {run.id} is still running in another process. Stop that process first."
        ) from None
    except OSError as error:
        raise StoreError(f"{store.get_studies_directory()} can't be written: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()
