"""Time each data source and each task type, on synthetic images, in a new process.

The first `check` starts from an empty cache. The other sources hold the same images and reuse its features,
so they differ only in the cost of reading. `train` and `evaluate` follow each `check`.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import click
from measurement import measure_command, print_table
from synthetic_shapes import write_shapes_dataset

# Each source's `data` argument, as a Python expression.
DATA_BY_SOURCE = {
    "a table, from an empty cache": "'photos/table.csv'",
    "a table": "'photos/table.csv'",
    "folders": "'folders'",
    "a zip": "'photos.zip'",
    "Parquet": "'photos.parquet'",
    "a DataFrame of bytes": "pandas.read_parquet('photos.parquet')",
    "a table of sets and numbers": "'photos/task_types.csv'",
}
TASKS_BY_SOURCE = {"folders": "colour,shape", "a table of sets and numbers": "tags:set,value:number"}


@click.command(help=__doc__)
@click.argument("image_count", default=1000)
def main(image_count):
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        write_sources(Path(directory), image_count)
        for index, source in enumerate(DATA_BY_SOURCE):
            measurements = measure_source(Path(directory), source, model_name=f"model{index}")
            rows.append([source, *(f"{measurement.wall_seconds:.1f}" for measurement in measurements)])
    print_table([f"Seconds, {image_count:,} images", "`check`", "`train`", "`evaluate`"], rows)


def write_sources(directory, image_count):
    """Write one dataset in every form that `DATA_BY_SOURCE` names."""
    image_directory = directory / "photos"
    table = write_shapes_dataset(image_directory, image_count)
    shutil.make_archive(directory / "photos", "zip", image_directory)
    for path, color, shape in table.itertuples(index=False):
        class_directory = directory / "folders" / color / shape
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(image_directory / path, class_directory)
    images = [{"bytes": (image_directory / path).read_bytes(), "path": path} for path in table.path]
    table.drop(columns="path").assign(image=images).to_parquet(directory / "photos.parquet")
    tags = table.colour + "|" + table["shape"]
    values = table.colour.str.len() + table.index % 7 / 10
    table[["path"]].assign(tags=tags, value=values).to_csv(image_directory / "task_types.csv", index=False)


def measure_source(directory, source, model_name):
    """Return the measurements of `check`, `train` and `evaluate`."""
    data = DATA_BY_SOURCE[source]
    tasks_keyword = f", tasks={TASKS_BY_SOURCE[source]!r}" if source in TASKS_BY_SOURCE else ""
    calls = [
        f"check({data}{tasks_keyword})",
        f"train({data}{tasks_keyword}, name={model_name!r})",
        f"evaluate('models:/{model_name}/1', {data})",
    ]
    programs = [f"import pandas, mtl_core; mtl_core.{call}" for call in calls]
    cache_directory = str(directory / "cache")
    return [
        measure_command(sys.executable, "-c", program, cwd=directory, MTL_CACHE_DIR=cache_directory)
        for program in programs
    ]


if __name__ == "__main__":
    main()
