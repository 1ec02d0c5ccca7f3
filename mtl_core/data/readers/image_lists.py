"""Tables with several images in a row, in several columns or as a list in a cell. Each row is one item."""

import re
from collections.abc import Sequence

from mtl_core.data.readers.image_paths import ImageLocator, has_image_suffix, has_multiple_image_names
from mtl_core.data.readers.tag_parsing import parse_list
from mtl_core.inference.images import IMAGE_SUFFIXES
from mtl_core.runtime.text_normalization import split_words

ROW_ITEM_COLUMN = "row_item"  # the metadata column that identifies the row of such an image

_SUFFIX_AND_SEPARATOR = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})[\s;,|]+", re.IGNORECASE)
# An image in a column with such a word in its name may have been made from the labels.
_ANNOTATION_WORDS = {
    *("annotated", "annotation", "annotations", "groundtruth", "gt", "heatmap", "label", "labels", "mask"),
    *("masks", "overlay", "seg", "segmentation", "target", "truth"),
}


def split_image_list(cell: str) -> list[str]:
    """Return the references in a cell: one, a list literal, or file names with a separator between them."""
    if (elements := parse_list(cell)) is not None:
        return list(filter(None, elements))
    if not has_multiple_image_names(cell):
        return [cell] if cell else []
    return list(filter(None, _SUFFIX_AND_SEPARATOR.sub("\\1\0", cell).split("\0")))


def split_references(cell: str, locator: ImageLocator) -> list[str]:
    """Return `split_image_list(cell)`, unless the whole cell is the name of a file."""
    references = split_image_list(cell)
    return references if references == [cell] or not cell or locator.locate(cell)[1] else [cell]


def is_image_cell(cell: str) -> bool:
    """Return whether `cell` names local image files by their suffix."""
    return "://" not in cell and any(map(has_image_suffix, split_image_list(cell)))


def has_annotation_name(column_names: Sequence[str]) -> bool:
    """Return whether any of the image columns is named as masks or other images of the labels are."""
    return any(not _ANNOTATION_WORDS.isdisjoint(split_words(name)) for name in column_names)
