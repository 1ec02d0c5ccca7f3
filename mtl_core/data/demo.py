"""The synthetic demo dataset, for trying the product without any data."""

import io
from itertools import cycle, islice
from pathlib import Path
from random import Random

from mtl_core.data.demo_drawing import draw_animal
from mtl_core.errors import MtlError
from mtl_core.runtime import progress
from mtl_core.settings.data import DataSettings
from mtl_core.settings.loading import replace_settings
from mtl_core.storage.output_directory import open_output_directory

_DRAWING_VERSION = 3  # Increment it when the drawings change, so that existing directories are regenerated.
_CLASS_BY_SPECIES = {"rabbits": "Mammals", "rats": "Mammals", "chickens": "Birds"}
_TABLE_NAME = "labels.csv"
_README_NAME = "README.txt"
_README = """\
This set is synthetic: mtl-core drew these rabbits, rats and chickens by code.
It is for trying the product. Scores on it say nothing about real photos.
The labels are those of each picture's nearest animal, for the tasks classes and species.
"""


def write_demo(directory: Path, seed: int = 0, count: int = 360) -> Path:
    """Write `count` images and their label table, and return the table's path. Existing images are reused."""
    species_by_name = _assign_species(count)
    rows = [f"{name},{_CLASS_BY_SPECIES[species]},{species}\n" for name, species in species_by_name.items()]
    _write_files(directory, seed, species_by_name, {_TABLE_NAME: "".join(["path,classes,species\n", *rows])})
    return directory / _TABLE_NAME


def write_demo_directories(directory: Path, seed: int, count: int) -> Path:
    """Write `count` images with one directory level for each task and no table, and return `directory`."""
    if not isinstance(count, int) or count < 1:
        raise MtlError(f"count must be an integer of at least 1; got {count!r}.")
    species_by_name = {
        f"{_CLASS_BY_SPECIES[species]}/{name}": species for name, species in _assign_species(count).items()
    }
    _write_files(directory, seed, species_by_name, {})
    return directory


def _assign_species(count: int) -> dict[str, str]:
    """Return each image's species, by file name."""
    all_species = islice(cycle(_CLASS_BY_SPECIES), count)
    return {f"{species}/{index:03}.jpg": species for index, species in enumerate(all_species)}


def _write_files(directory: Path, seed: int, species_by_name: dict[str, str], tables: dict[str, str]) -> None:
    generation_key = f"{_DRAWING_VERSION} {seed}"
    with open_output_directory(directory) as output:
        for name in (_README_NAME, *tables, *species_by_name):
            output.check_replaceable(name)
        output.write_file(_README_NAME, _README.encode())
        for name, species in species_by_name.items():
            if not output.is_generated(name, generation_key):
                stream = io.BytesIO()
                draw_animal(species, Random(f"{seed} {name}")).save(stream, "JPEG", quality=88)
                output.write_file(name, stream.getvalue(), generation_key)
        for name, text in tables.items():
            output.write_file(name, text.encode())


_DEMO_DIRECTORY = "mtl-demo"


def get_demo_table_path() -> Path:
    """Return the table that `use_demo_by_default` writes. It may not exist."""
    return Path(_DEMO_DIRECTORY, _TABLE_NAME).absolute()


def use_demo_by_default[S: DataSettings](settings: S) -> S:
    """Return the settings unchanged, or pointed at a new demo dataset if they name no data."""
    if settings.data is not None:
        return settings
    if provided := [key for key in ("val", "test", "root") if getattr(settings, key)]:
        raise MtlError(f"--{provided[0]} was given without --data. Name the training data too.")
    table = write_demo(get_demo_table_path().parent)
    progress.log_info(f"No data was given, so this uses a synthetic demo set, drawn in {table.parent}.")
    return replace_settings(settings, data=table)
