"""A confusion matrix's layout at each viewport width. Scaling one layout down would make it illegible."""

import math
from dataclasses import dataclass

from rich.cells import cell_len

from mtl_core.reports.abbreviation import abbreviate_names
from mtl_core.tasks.multiclass.details import ConfusionCounts

_CHARACTER_WIDTH = 6.7  # pixels, in the style sheet's 11 px monospace font
_MIN_CELL_SIZE, _MAX_CELL_SIZE = 13, 52
_PREFERRED_GRID_SIZE = 460
# By CSS class: the available width in pixels, and a label's maximum width in columns.
_BREAKPOINTS = {"phone": (328, 16), "pane": (465, 20), "medium": (750, 24), "wide": (1040, 26)}


@dataclass(frozen=True)
class MatrixLayout:
    """The visible part of a confusion matrix. Sizes are in pixels."""

    tick_labels: tuple[tuple[str, str], ...]  # full and abbreviated
    # True index, predicted index, image count, and that count's fraction of its row.
    nonzero_cells: tuple[tuple[int, int, int, float], ...]
    hidden_label_count: int
    cell_size: int
    left_margin: int

    @property
    def grid_size(self) -> int:
        return self.cell_size * len(self.tick_labels)

    @property
    def top_margin(self) -> int:
        """The height of the column labels, which are rotated unless each fits in a cell."""
        if all(self.can_fit_in_cell(abbreviation) for _, abbreviation in self.tick_labels):
            return min(16, self.left_margin - 1)
        return self.left_margin

    def can_fit_in_cell(self, text: object) -> bool:
        return cell_len(str(text)) * _CHARACTER_WIDTH < self.cell_size + 1


def build_matrix_layouts(confusion: ConfusionCounts) -> dict[MatrixLayout, list[str]]:
    """Return each distinct layout with the breakpoints that use it. A small matrix has only one."""
    breakpoints_by_layout: dict[MatrixLayout, list[str]] = {}
    for breakpoint_name, (max_width, label_width) in _BREAKPOINTS.items():
        layout = _build_layout(confusion, max_width, label_width)
        breakpoints_by_layout.setdefault(layout, []).append(breakpoint_name)
    return breakpoints_by_layout


def _build_layout(confusion: ConfusionCounts, max_width: int, label_width: int) -> MatrixLayout:
    """Keep as many classes as fit in `max_width`, preferring those in the most frequent errors."""
    labels = confusion.labels
    abbreviations = abbreviate_names(labels, label_width)
    margin = 8 + math.ceil(_CHARACTER_WIDTH * max(map(cell_len, abbreviations.values())))
    max_grid_size = max_width - margin - 1

    errors_first = sorted(confusion.cells, key=lambda cell: (cell[0] == cell[1], -cell[2]))
    by_priority = dict.fromkeys(
        [*(index for cell in errors_first for index in cell[:2]), *range(len(labels))]
    )
    visible_classes = sorted(list(by_priority)[: max_grid_size // _MIN_CELL_SIZE])
    positions = {class_index: position for position, class_index in enumerate(visible_classes)}
    cell_size = min(max_grid_size, _PREFERRED_GRID_SIZE) // len(visible_classes)
    return MatrixLayout(
        tick_labels=tuple((labels[index], abbreviations[labels[index]]) for index in visible_classes),
        nonzero_cells=tuple(
            (positions[true_class], positions[predicted_class], image_count, row_fraction)
            for true_class, predicted_class, image_count, row_fraction in confusion.cells
            if true_class in positions and predicted_class in positions
        ),
        hidden_label_count=confusion.omitted_label_count + len(labels) - len(visible_classes),
        cell_size=min(max(cell_size, _MIN_CELL_SIZE), _MAX_CELL_SIZE),
        left_margin=margin,
    )
