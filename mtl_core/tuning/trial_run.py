"""A trial's MLflow run, from its start to its stored result."""

import json
from dataclasses import replace

from mtl_core.errors import redact_credentials
from mtl_core.experiment import run_logging
from mtl_core.experiment.callbacks import CallbackRunner
from mtl_core.experiment.plan import Plan
from mtl_core.experiment.run_logging import STATE_TAG
from mtl_core.models.partition import BackbonePartition
from mtl_core.settings.resolved import ResolvedSettings
from mtl_core.tasks import get_task_type
from mtl_core.tasks.custom_metrics import CustomMetrics
from mtl_core.tasks.scoring import align_outputs
from mtl_core.tracking.command_runs import RUN_TYPE_TAG
from mtl_core.tracking.runs import Run
from mtl_core.training.checkpoints import TrainingState
from mtl_core.training.trainer import Trainer
from mtl_core.tuning.study import TrialParameters
from mtl_core.tuning.trial_result import TRIAL_NUMBER_TAG, TRIAL_STATES, TrialResult

_RESULT_FILE = "outcome.json"
_MAX_ERROR_LENGTH = 4000  # enough for a traceback, and within MLflow's limit for a tag


class TrialRun:
    """Starts a child run of the study, unless an earlier attempt ended. With a `result`, it logs no more."""

    def __init__(
        self, plan: Plan, study_run: Run, parameters: TrialParameters, settings: ResolvedSettings
    ) -> None:
        self.number, self.config, self._plan = parameters.number, settings.config, plan
        self.result = _recover_result(study_run, self.number) if parameters.is_retry else None
        if self.result:
            return
        tags = {RUN_TYPE_TAG: "trial", TRIAL_NUMBER_TAG: str(self.number), STATE_TAG: "running"}
        self._run = study_run.start_child(f"trial {self.number:02d}", tags)
        run_logging.log_plan(self._run, plan, settings)
        values = settings.get_effective_values()
        params = {f"weight.{task}": weight for task, weight in self.config.loss_weights.items()}
        params["lr"] = self.config.lr
        params |= {key: values[key] for key in parameters.overrides if key != "weights"}
        self._unscored = TrialResult(
            number=self.number, state="failed", run_id=self._run.id, params=params, repeat=self.config.repeat
        )
        if parameters.error:
            self.log_failure(parameters.error)

    def create_callback_runner(self, trainer: Trainer, index: int) -> CallbackRunner:
        return CallbackRunner(self._plan.settings.callbacks, trainer, index, self._run.id, self.number)

    def log_epoch(self, state: TrainingState) -> None:
        if not self.result:
            run_logging.log_epoch(self._run, state)

    def log_result(self, partition: BackbonePartition, state: TrainingState) -> None:
        """End the trial as complete, or as pruned if it stopped early. Trial 0 is never pruned."""
        if self.result:
            return
        run_logging.log_best_epoch(self._run, self._plan, partition, state)
        metrics, tasks = state.history[state.best_epoch - 1], self._plan.dataset.tasks
        keys = {task.name: f"val_{get_task_type(task).headline_metric[0]}/{task.name}" for task in tasks}
        is_stopped_early = len(state.history) != self.config.epochs or state.timed_out
        result = replace(
            self._unscored,
            state="pruned" if is_stopped_early and self.number > 0 else "complete",
            objective_value=state.best_objective_value,
            score=metrics["val_score"],
            task_scores={task: metrics[key] for task, key in keys.items() if key in metrics},
            task_losses={task: metrics[key] for task in keys if (key := f"val_loss/{task}") in metrics},
            task_objectives=self._compute_task_objectives(state),
            epoch_count=len(state.history),
            timed_out=state.timed_out,
        )
        self._end_run(result)

    def log_failure(self, cause: str, epoch_count: int = 0) -> TrialResult:
        """End the trial as failed after `epoch_count` reported epochs, unless it has ended."""
        error = redact_credentials(cause)[:_MAX_ERROR_LENGTH]
        return self.result or self._end_run(replace(self._unscored, error=error, epoch_count=epoch_count))

    def _compute_task_objectives(self, state: TrainingState) -> dict[str, float]:
        plan, search = self._plan, self._plan.resolved.search
        if not (search and search.objectives == "tasks"):
            return {}
        metrics = CustomMetrics(plan.settings.metrics, plan.dataset.tasks)
        logits, targets = (
            state.validation_logits["logits"].numpy(),
            plan.scored_dataset.get_split_targets("val"),
        )
        return {
            labeled.task.name: metrics.compute_selection_score(
                labeled, self.config.ranking_metrics[labeled.task.name]
            )
            for labeled in align_outputs(plan.decoder, logits, targets)
        }

    def _end_run(self, result: TrialResult) -> TrialResult:
        self._run.write_artifact(_RESULT_FILE, json.dumps(result.to_dict()))
        self._run.log(tags={STATE_TAG: result.state} | ({"error": result.error} if result.error else {}))
        self._run.set_status("FAILED" if result.error else "FINISHED")
        self.result = result
        return result


def mark_lost_trial(study_run: Run, result: TrialResult) -> None:
    """Mark the runs of a trial that killed its worker, and so couldn't log its own failure."""
    for run in _list_attempts(study_run, result.number):
        run.log(tags={STATE_TAG: "failed", "error": str(result.error)})
        run.set_status("FAILED")


def _recover_result(study_run: Run, number: int) -> TrialResult | None:
    """Return the result of an attempt that ended. Delete those that didn't, so that a trial has one run."""
    for run in _list_attempts(study_run, number):
        if run.tags.get(STATE_TAG) in TRIAL_STATES:
            return TrialResult.from_dict(json.loads(run.read_artifact(_RESULT_FILE)))
        run.log(tags={STATE_TAG: "interrupted"})
        run.set_status("KILLED")
        run.delete()
    return None


def _list_attempts(study_run: Run, number: int) -> list[Run]:
    return [run for run in study_run.list_children() if run.tags.get(TRIAL_NUMBER_TAG) == str(number)]
