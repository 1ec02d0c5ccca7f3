"""The sentences that say what a study gained over its baseline, trial 0, and in which stage."""

from collections.abc import Collection, Sequence

from mtl_core.inference.task import Task
from mtl_core.reports.schema import BlendMember, Stage, StudySummary
from mtl_core.runtime.formatting import format_percentage_points

_ROW_SCORE_BY_TYPE = {
    "label": "a multiclass task counts by its accuracy",
    "set": "a multilabel task counts by the mean of each image's F1",
    "number": "a regression task counts by its skill, 1 − MAE / MAE of predicting the median",
}


def describe_mean_score(tasks: Sequence[Task]) -> str:
    """Say what a stage's score averages, for the task types in `tasks`. Plain accuracy needs no note."""
    type_names = {task.type_name for task in tasks}
    terms = [term for type_name, term in _ROW_SCORE_BY_TYPE.items() if type_name in type_names]
    return f"In the mean score, {'; '.join(terms)}." if terms and type_names != {"label"} else ""


def format_definitions(params: Collection[str], members: Sequence[BlendMember]) -> str:
    """Define trial 0, and `tail_start` if the best trial's `params` or the table of `members` show it."""
    sentences = ["Trial 0 is the untuned baseline."]
    if members or "tail_start" in params:
        sentences.append("tail_start is the backbone block at which the trainable tail begins.")
    return " ".join(sentences)


def format_study_verdict(study: StudySummary) -> tuple[str, str]:
    """Return a headline on the model's gain over trial 0, and the evidence for it."""
    if study.best_trial_number == 0 and not study.is_ensemble:
        return "No trial scored higher than trial 0.", "The model has the untuned settings."
    if (gain := study.gain) is None:
        return (
            "No gain over trial 0 is claimed.",
            "Validation data selected the model, so a gain needs a test split and a complete trial 0.",
        )
    low, high = map(format_percentage_points, gain.interval)
    evidence = (
        f"Against trial 0, the model changes mean test {study.gain_metric} by "
        f"{format_percentage_points(gain.value)} points (paired 95% interval {low} to {high}): "
        f"{gain.better:,} predictions are better and {gain.worse:,} are worse."
    )
    if stages := study.stages[1 : -1 if study.is_sampled else None]:
        evidence += f" By stage: {', '.join(map(_describe_stage, stages))}."
    if gain.within_noise:
        return "The model's difference from trial 0 is not statistically significant.", evidence
    points = format_percentage_points(abs(gain.value)).removeprefix("+")
    return (
        f"The model scores {points} points {'higher' if gain.value > 0 else 'lower'} than trial 0.",
        evidence,
    )


def _describe_stage(stage: Stage) -> str:
    if stage.step_gain is None:
        return f"nothing from the {stage.step}"
    return f"{format_percentage_points(stage.step_gain.value)} from the {stage.step}"
