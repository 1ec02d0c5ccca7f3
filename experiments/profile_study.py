"""Profile a study by phase, by sampling its threads' stacks. It takes the options of `mtl tune`."""

import sys
import threading
import time
from collections import Counter

from mtl_core.cli.main import cli

SAMPLING_INTERVAL = 0.02  # seconds

# A sample counts toward the first phase that has a module on the stack.
MODULE_PREFIXES_BY_PHASE = {
    "imports": ("importlib._bootstrap",),
    "export, final scores, report and registration": (
        "exporters.ensemble",
        "publishing.publish",
        "models.onnx_export",
    ),
    "logging, curves and checkpoints": ("tracking.", "experiment.run_logging"),
    "trunk pass, or checking the cache": ("features.",),
    "training": ("training.trainer",),
    "Optuna": ("tuning.study",),
    "reading and checking the data": ("data.",),
    "loading the backbone": ("models.backbones",),
}
TRIAL_MODULES = {"tuning.objective", "training.trainer"}


def main():
    seconds_by_phase = Counter()
    threading.Thread(
        target=sample_stacks, args=(seconds_by_phase, threading.get_ident()), daemon=True
    ).start()
    cli(["tune", *sys.argv[1:]], standalone_mode=False)
    print()
    for phase, seconds in seconds_by_phase.most_common():
        print(f"{seconds:7.1f} s {seconds / seconds_by_phase.total():6.1%}  {phase}")


def sample_stacks(seconds_by_phase, main_thread_id):
    """Add the elapsed time to `seconds_by_phase`, until the process exits."""
    previous_time = time.perf_counter()
    while True:
        time.sleep(SAMPLING_INTERVAL)
        now = time.perf_counter()
        stacks = {thread_id: list_stack_modules(frame) for thread_id, frame in sys._current_frames().items()}
        # Trials in threads divide the interval among them, since the main thread only waits for them.
        trial_stacks = [stack for stack in stacks.values() if TRIAL_MODULES.intersection(stack)]
        active_stacks = trial_stacks or [stacks[main_thread_id]]
        for stack in active_stacks:
            seconds_by_phase[classify_stack(stack)] += (now - previous_time) / len(active_stacks)
        previous_time = now


def list_stack_modules(frame):
    modules = []
    while frame:
        modules.append(frame.f_globals.get("__name__", "").removeprefix("mtl_core."))
        frame = frame.f_back
    return modules


def classify_stack(modules):
    for phase, prefixes in MODULE_PREFIXES_BY_PHASE.items():
        if any(module.startswith(prefixes) for module in modules):
            return phase
    return "the rest"


if __name__ == "__main__":
    main()
