"""The values of the `slice_by` column. They are read from the source when needed, and never stored."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from mtl_core.data.dataset import SPLIT_DISPLAY_NAMES, Dataset
from mtl_core.data.digests import DigestCache
from mtl_core.data.readers.slice_column import get_slice_name
from mtl_core.data.readers.sources import LabelledRows
from mtl_core.data.staging.labelled import read_staged
from mtl_core.errors import MtlError
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Floats
from mtl_core.runtime.text_normalization import normalize_name
from mtl_core.settings.data import SourceSettings
from mtl_core.tasks import get_task_type
from mtl_core.tasks.slices import SliceColumn, Slices, score_slices


def load_slice_column(
    settings: SourceSettings, read: Callable[[SourceSettings], LabelledRows], dataset: Dataset, split: str
) -> SliceColumn | None:
    """Return the values of the rows in `split`, or None without `slice_by`. `read` read `dataset`."""
    if not (name := get_slice_name(settings)):
        return None
    rows = dataset.get_split_rows(split)
    for task, cells in zip(dataset.tasks, dataset.cells, strict=True):
        if normalize_name(task.name) == normalize_name(name):
            parse_cell = get_task_type(task).parse_cell
            values = [_list_values(parse_cell(cells[row])) if cells[row] else () for row in rows]
            break
    else:
        values = [
            (cell,) if cell else () for cell in _match_cells(read_staged(settings, read), dataset, split)
        ]
    if not any(values):
        raise MtlError(
            f"--slice-by names {name!r}, but none of the {len(rows):,} {SPLIT_DISPLAY_NAMES[split]} images "
            "has a value for it. Fill in the column, or omit --slice-by."
        )
    return SliceColumn(name, values)


def score_split_slices(
    column: SliceColumn | None, dataset: Dataset, split: str, decoder: Decoder, logits: Floats
) -> Slices | None:
    if column is None:
        return None
    rows = dataset.get_split_rows(split)
    return score_slices(column, decoder, logits, dataset.get_scored_targets(rows), dataset.groups[rows])


def _list_values(target: object) -> tuple[str, ...]:
    return tuple(map(str, target)) if isinstance(target, list) else (str(target),)


def _match_cells(data: LabelledRows, dataset: Dataset, split: str) -> list[str]:
    """Match rows by path. A stored run may still read its images from another copy, which digests match."""
    images = [dataset.images[row] for row in dataset.get_split_rows(split)]
    cells = {record.path: cell for record, cell in zip(data.rows, data.slice_cells, strict=False)}
    cells_by_path = {str(path): cell for path, cell in cells.items()}
    if all(image.path in cells_by_path for image in images):
        return [cells_by_path[image.path] for image in images]
    with ThreadPoolExecutor() as pool:
        digests = (result.digest for result in DigestCache(pool).hash_files(list(cells)))
        cells_by_digest = dict(zip(digests, cells.values(), strict=True))
    return [cells_by_digest.get(image.digest, "") for image in images]
