import base64
import json
import sqlite3
import zlib
from contextlib import closing

from mtl_core.publishing.study import find_pareto_trials, log_trial_ranks, save_study_views
from mtl_core.reports.schema import StudySummary, TrialSummary
from mtl_core.tracking.command_runs import start_command_run
from mtl_core.tuning.trial_result import TrialResult


def test_store_error_on_saved_views_only_omits_their_links(client, capfd):
    run = start_command_run("tune", None, "shapes")
    with closing(sqlite3.connect("mlflow.db")) as connection:
        connection.execute(
            "CREATE TRIGGER t BEFORE INSERT ON experiment_tags BEGIN SELECT RAISE(ABORT, 'no'); END"
        )
    summary = StudySummary(trials=[], best_trial_number=0)
    assert save_study_views(run, "shapes v1", summary, []) == (None, None)
    assert "`place`" in capfd.readouterr().err


def test_pareto_trials_are_complete_and_not_dominated():
    specs = [("complete", 0.9, 0.5), ("pruned", 1, 1), ("complete", 0.8, 0.5), ("complete", 0.5, 0.9)]
    results = [
        TrialResult(number=number, state=state, task_scores={"a": first, "b": second})
        for number, (state, first, second) in enumerate(specs)
    ]
    assert find_pareto_trials(results) == [0, 3]


def test_pareto_tag_and_names_follow_the_latest_ranks_unless_renamed(client):
    run = start_command_run("tune", None, "shapes")
    children = [
        run.start_child(name, {"trial": str(number)}) for number, name in enumerate(["trial 00", "mine"])
    ]
    for best in 0, 1:
        trials = [
            TrialSummary(
                number=number,
                state="complete",
                params={},
                score=0.5,
                rank=1 + (number != best),
                is_pareto_optimal=number == best,
            )
            for number in (0, 1)
        ]
        summary = StudySummary(trials=trials, best_trial_number=best)
        log_trial_ranks(run.list_children(), summary)
    logged = [client.get_run(child.id) for child in children]
    assert [(child.info.run_name, child.data.tags["pareto_optimal"]) for child in logged] == [
        ("trial 00: #2, 50.0%", ""),
        ("mine", "true"),
    ]

    save_study_views(run, "shapes v1", summary, [])
    view = json.loads(
        client.get_experiment(run.experiment_id).tags[f"mlflow.sharedViewState.trials-{run.id}"]
    )
    state = json.loads(zlib.decompress(base64.b64decode(view["state"].removeprefix("deflate;"))))
    assert "tags.`pareto_optimal`" in state["selectedColumns"]
