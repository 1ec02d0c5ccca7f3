"""A batch as Label Studio tasks with predictions, and the labelling config that they refer to."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from mtl_core.data.readers.batch_columns import IMAGE_URL_KEY
from mtl_core.data.readers.label_normalization import parse_label_names
from mtl_core.data.records import Inventory
from mtl_core.errors import MtlError
from mtl_core.labelling.batch import BatchColumns, BatchRow, get_shared_cells
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import get_natural_sort_key
from mtl_core.settings.data import SourceSettings
from mtl_core.tasks import TaskType, get_task_type_by_name


@dataclass(frozen=True)
class Control:
    """The input element of one task."""

    name: str
    task_type: TaskType
    choices: list[str]  # empty for a number


def build_controls(inventory: Inventory, columns: BatchColumns, settings: SourceSettings) -> list[Control]:
    """Return each task's control, or raise `MtlError` if its export couldn't be read with the data."""
    if missing_names := [name for name in inventory.task_names if name not in columns.labels]:
        raise MtlError(
            f"--label-studio requires one column for each task, but {format_list(missing_names)} is made of "
            "several. Omit --label-studio, and fill in the CSV file."
        )
    label_names = parse_label_names(settings.label_names, list(inventory.task_names), "keep")
    controls = []
    for index, (name, type_name) in enumerate(zip(inventory.task_names, inventory.task_types, strict=True)):
        task_type = get_task_type_by_name(type_name)
        cells = {record.labels[index] for record in inventory.rows}
        labels = {label for cell in cells for label in task_type.parse_labels(cell)}
        labels.update(label_names.get(name, {}).values())
        if not labels and type_name != "number":
            raise MtlError(
                f"--label-studio requires the labels of {name}, and no image has one yet. "
                f"Name them with --label-names '{{{name}: [first, second]}}'."
            )
        controls.append(Control(name, task_type, sorted(labels, key=get_natural_sort_key)))
    return controls


def format_config(controls: Sequence[Control]) -> bytes:
    """Return the XML of the labelling interface."""
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name=IMAGE_URL_KEY, value=f"${IMAGE_URL_KEY}", zoomControl="true")
    for control in controls:
        ElementTree.SubElement(view, "Header", value=control.name)
        element = ElementTree.SubElement(
            view, "Choices" if control.choices else "Number", name=control.name, toName=IMAGE_URL_KEY
        )
        if control.choices:
            element.set("choice", "single" if control.task_type.is_single_label else "multiple")
            element.set("showInline", "true")
        for choice in control.choices:
            ElementTree.SubElement(element, "Choice", value=choice)
    ElementTree.indent(view)
    return f"{ElementTree.tostring(view, encoding='unicode')}\n".encode()


def find_document_root(images: Sequence[Path]) -> Path:
    """Return the directory that image URLs start from. Label Studio serves only its subdirectories."""
    return Path(os.path.commonpath({image.parent for image in images})).parent


def format_tasks(
    inventory: Inventory,
    columns: BatchColumns,
    controls: Sequence[Control],
    rows: Sequence[BatchRow],
    images: Sequence[Path],
) -> bytes:
    """Return the JSON tasks of `rows`, whose local files are `images`. The suggestions are predictions."""
    document_root = find_document_root(images)
    tasks = []
    for row, image in zip(rows, images, strict=True):
        url = f"/data/local-files/?d={quote(image.relative_to(document_root).as_posix())}"
        results = _build_results(controls, row.suggestions)
        tasks.append(
            {
                "data": {IMAGE_URL_KEY: url} | get_shared_cells(inventory, columns, row),
                "predictions": [{"model_version": "mtl select", "result": results}] if results else [],
            }
        )
    return json.dumps(tasks, ensure_ascii=False, indent=1).encode()


def _build_results(controls: Sequence[Control], suggestions: Mapping[str, str]) -> list[dict[str, Any]]:
    results = []
    for control in controls:
        if cell := suggestions.get(control.name):
            result_type = "choices" if control.choices else "number"
            value = list(control.task_type.parse_labels(cell)) if control.choices else float(cell)
            results.append(
                {
                    "from_name": control.name,
                    "to_name": IMAGE_URL_KEY,
                    "type": result_type,
                    "value": {result_type: value},
                }
            )
    return results
