"""The files of a selected batch: its table, its contact sheet, and optionally Label Studio's two."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mtl_core.data.image_ref import ImageRef
from mtl_core.data.records import Inventory
from mtl_core.data.staging.origins import find_origin
from mtl_core.inference.intensity import IntensityMapping
from mtl_core.labelling import label_studio
from mtl_core.labelling.batch import (
    BatchRow,
    find_batch_columns,
    format_batch,
    format_path_cell,
    resolve_batch_path,
)
from mtl_core.labelling.sampling import Pick
from mtl_core.labelling.source_tables import TableHeader
from mtl_core.reports.abbreviation import abbreviate_names
from mtl_core.reports.contact_sheet import Caption, render_contact_sheet
from mtl_core.reports.drawing import BLUE, MUTED_COLOR
from mtl_core.settings.selection import SelectSettings
from mtl_core.storage.output_files import check_replaceable, open_output_file
from mtl_core.tasks import get_task_type_by_name

_COMMAND = "select"
_MAX_CAPTIONED_TASKS = 4


@dataclass(frozen=True)
class LabelStudioFiles:
    tasks: str
    config: str
    document_root: str  # the value for LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT


class BatchWriter:
    """Checks on construction that it may write its files, so that no feature extraction is wasted."""

    def __init__(self, settings: SelectSettings) -> None:
        suffixes = [".csv", ".png", *([".json", ".xml"] if settings.label_studio else [])]
        self._settings = settings
        self.table_path = resolve_batch_path(settings.out, "batch", suffixes)
        self.contact_sheet_path = self.table_path.with_suffix(".png")
        for path in (self.table_path, *map(self.table_path.with_suffix, suffixes[1:])):
            check_replaceable(path, _COMMAND)

    def write_files(
        self,
        inventory: Inventory,
        headers: Sequence[TableHeader | None],
        picks: Sequence[Pick],
        intensity: IntensityMapping,
    ) -> LabelStudioFiles | None:
        """Write the batch. `headers` are those of the data."""
        images = [self._get_local_image(inventory, pick.index) for pick in picks]
        rows = [
            BatchRow(
                index=pick.index,
                tile_number=number,
                path_cell=self._format_path(inventory.rows[pick.index].path)
                or self._format_path(image)
                or "",
                selected_by=pick.selected_by,
                suggestions=pick.suggestions,
            )
            for number, (pick, image) in enumerate(zip(picks, images, strict=True), 1)
        ]
        columns = find_batch_columns(inventory, headers, [pick.index for pick in picks])
        references = [
            ImageRef(str(inventory.rows[pick.index].path), inventory.digests[pick.index]) for pick in picks
        ]
        captions = _build_captions(inventory, picks)
        contents = {
            self.table_path: format_batch(inventory, columns, rows),
            self.contact_sheet_path: render_contact_sheet(
                f"Images to label in {self.table_path.name}", references, captions, intensity
            ),
        }
        files = None
        if self._settings.label_studio:
            controls = label_studio.build_controls(inventory, columns, self._settings)
            tasks_path, config_path = map(self.table_path.with_suffix, (".json", ".xml"))
            contents[tasks_path] = label_studio.format_tasks(inventory, columns, controls, rows, images)
            contents[config_path] = label_studio.format_config(controls)
            files = LabelStudioFiles(
                str(tasks_path), str(config_path), str(label_studio.find_document_root(images))
            )
        for path, content in contents.items():
            with open_output_file(path, _COMMAND) as stream:
                stream.write(content)
        return files

    def _format_path(self, image: Path) -> str | None:
        return format_path_cell(image, self.table_path, self._settings.root)

    def _get_local_image(self, inventory: Inventory, index: int) -> Path:
        """Return the row's file. A staged one is copied beside the batch, which must outlive the cache."""
        path = inventory.rows[index].path
        if not find_origin(path):
            return path
        copy_path = (
            self.table_path.with_name(f"{self.table_path.stem}-images")
            / inventory.digests[index][:12]
            / path.name
        )
        with open_output_file(copy_path, _COMMAND) as stream:
            stream.write(path.read_bytes())
        return copy_path


def _build_captions(inventory: Inventory, picks: Sequence[Pick]) -> list[Caption]:
    task_types = dict(
        zip(inventory.task_names, map(get_task_type_by_name, inventory.task_types), strict=True)
    )
    names = abbreviate_names(inventory.task_names, 10)
    return [
        [
            (f"selection: {pick.selected_by}", MUTED_COLOR),
            *(
                (f"{names[task]}: {task_types[task].format_cell(cell)}?", BLUE)
                for task, cell in list(pick.suggestions.items())[:_MAX_CAPTIONED_TASKS]
            ),
        ]
        for pick in picks
    ]
