"""Time each command through each interface, on synthetic images, in a new process.

`check` starts from an empty cache and fills it, so `train`, `tune` and `register` read cached features. An
interface adds a constant overhead, so only the first image count is run through all three.
"""

import json
import sys
import tempfile
from pathlib import Path

import click
from measurement import PROJECT_ROOT, measure_command, print_table
from synthetic_shapes import write_shapes_dataset

CLI, PYTHON, MLFLOW_RUN = INTERFACES = ("`mtl`", "Python", "`mlflow run`")
TRAINED_MODEL = "models:/photos/1"
TUNED_MODEL = "models:/photos/2"
DATA_OPTION = {"data": "photos/table.csv"}
PRINT_FIRST_RUN_ID = "import json, mlflow; print(json.dumps(mlflow.search_model_versions()[-1].run_id))"


@click.command(help=__doc__)
@click.argument("image_counts", nargs=-1, type=int)
def main(image_counts):
    first_count, *other_counts = image_counts or (100, 2000)
    cases = [(interface, first_count) for interface in INTERFACES] + [(CLI, count) for count in other_counts]
    columns = [measure_all_commands(*case) for case in cases]
    rows = [[f"`{command}`", *(f"{column[command]:.1f}" for column in columns)] for command in columns[0]]
    print_table(["Seconds", *(f"{interface}, {count:,} images" for interface, count in cases)], rows)


def measure_all_commands(interface, image_count):
    """Run the commands in order in one store, and return the wall seconds of each."""
    seconds_by_command = {}
    with tempfile.TemporaryDirectory() as directory:
        image_path = write_shapes_dataset(Path(directory, "photos"), image_count).path[0]
        cache_directory = str(Path(directory, "cache"))

        def run_python(*arguments):
            return measure_command(sys.executable, *arguments, cwd=directory, MTL_CACHE_DIR=cache_directory)

        def record_time(command, arguments, options):
            measurement = run_python(*build_python_arguments(interface, command, arguments, options))
            seconds_by_command[command] = measurement.wall_seconds

        record_time("check", {}, DATA_OPTION)
        record_time("train", {}, DATA_OPTION)
        training_run_id = json.loads(run_python("-c", PRINT_FIRST_RUN_ID).stdout)
        record_time("tune", {}, DATA_OPTION)
        record_time("register", {"run_id": training_run_id}, {"name": "again"})
        record_time("evaluate", {"model_uri": TUNED_MODEL}, DATA_OPTION)
        record_time("compare", {"model_a": TRAINED_MODEL, "model_b": TUNED_MODEL}, DATA_OPTION)
        record_time("promote", {"model_uri": TUNED_MODEL}, {})
        record_time("predict", {"model_uri": TUNED_MODEL, "images": "photos"}, {})
        record_time("explain", {"model_uri": TUNED_MODEL, "images": f"photos/{image_path}"}, {})
        record_time("export", {"model_uri": TUNED_MODEL}, {"out": "exported"})
        record_time("augment", {}, DATA_OPTION | {"out": "copies"})
    return seconds_by_command


def build_python_arguments(interface, command, arguments, options):
    """Return the interpreter's arguments that run `command` through `interface`."""
    if interface == CLI:
        cli_options = [token for key, value in options.items() for token in (f"--{key}", value)]
        return ["-m", "mtl_core", command, *arguments.values(), *cli_options]
    if interface == PYTHON:
        return ["-c", f"import mtl_core; mtl_core.{command}(**{arguments | options!r})"]
    parameters = [token for key, value in (arguments | options).items() for token in ("-P", f"{key}={value}")]
    return ["-m", "mlflow", "run", PROJECT_ROOT, "-e", command, "--env-manager", "local", *parameters]


if __name__ == "__main__":
    main()
