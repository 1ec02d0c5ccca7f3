import threading
from concurrent.futures import ThreadPoolExecutor

from mtl_core.tracking import runs, store
from mtl_core.tracking.runs import Run

THREAD_COUNT = 8
STEP_COUNT = 5


def test_concurrent_trials_lose_no_logged_data(client):
    study_run = Run.start(store.get_or_create_experiment(None, "threads"), "study", {})
    barrier = threading.Barrier(THREAD_COUNT, timeout=60)

    def log_trial(number):
        run = Run.open(study_run.id).start_child(f"trial {number}", {})
        barrier.wait()
        run.log_dataset("dataset", f"digest {number // THREAD_COUNT}", "source", {}, "training")
        for step in range(STEP_COUNT):
            run.log(params={"number": number}, metrics={"loss": number + step}, step=step)
        run.write_artifact("directory/number.txt", str(number))
        run.set_status("FINISHED")
        return run.id

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        run_ids = list(pool.map(log_trial, range(2 * THREAD_COUNT)))
    trial_runs: dict[str, Run] = {run.id: run for run in study_run.list_children()}
    assert trial_runs.keys() == set(run_ids)
    for number, run_id in enumerate(run_ids):
        run: Run = trial_runs[run_id]
        assert (run.status, run.get_study_run().id) == ("FINISHED", study_run.id)
        assert len(client.get_run(run_id).inputs.dataset_inputs) == 1
        assert run.params["number"] == run.read_artifact("directory/number.txt") == str(number)
        losses = [metric.value for metric in client.get_metric_history(run_id, "loss")]
        assert losses == [number + step for step in range(STEP_COUNT)]


def test_deferred_metrics_are_stored_after_the_interval_and_before_the_run_ends(client, monkeypatch):
    run = Run.start(store.get_or_create_experiment(None, "deferred"), "trial", {})

    def log_step(step, interval):
        monkeypatch.setattr(runs, "_MIN_BATCH_INTERVAL", interval)
        run.log(metrics={"loss": step}, step=step, may_defer=True)
        return get_steps()

    def get_steps():
        return [metric.step for metric in client.get_metric_history(run.id, "loss")]

    stored_steps = [log_step(step, interval) for step, interval in enumerate([60, 60, 0, 60])]
    assert stored_steps == [[0], [0], [0, 1, 2], [0, 1, 2]]
    run.set_status("FINISHED")
    assert get_steps() == [0, 1, 2, 3]
