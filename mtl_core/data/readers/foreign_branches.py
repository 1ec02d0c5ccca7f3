"""Detect the branches of an image directory that are unlike its classes, such as another tool's plots."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mtl_core.data.readers.listing import DirectoryNames
from mtl_core.data.readers.task_specs import format_task_specs
from mtl_core.errors import AmbiguousDataError
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.runtime.text_normalization import get_common_prefix_length

_SUFFIX_SYNONYMS = {".jpeg": ".jpg", ".jfif": ".jpg", ".tiff": ".tif"}
_MIN_FOREIGN_FILE_FRACTION = 0.25  # relative to a branch's images; a README among them is not evidence


@dataclass
class _Branch:
    leaf_sizes: Counter[DirectoryNames] = field(default_factory=Counter)
    image_suffixes: Counter[str] = field(default_factory=Counter)
    other_suffixes: Counter[str] = field(default_factory=Counter)

    @property
    def depth(self) -> int:
        return max(map(len, self.leaf_sizes))


def reject_foreign_branches(
    root: Path, images: Iterable[tuple[DirectoryNames, str]], other_files: Iterable[Path]
) -> None:
    """Raise for a minority of branches with other files than the rest, or for a single one of another depth.

    `images` holds the label directories and the name of each image. `other_files` are relative to `root`.
    """
    counts = Counter(
        (directories, name.rpartition(".")[2].lower()) for directories, name in images if directories
    )
    level = get_common_prefix_length({directories for directories, _ in counts})
    branches: dict[str, _Branch] = defaultdict(_Branch)
    for (directories, suffix), count in counts.items():
        if len(directories) > level:
            branch = branches[directories[level]]
            branch.leaf_sizes[directories] += count
            branch.image_suffixes[_SUFFIX_SYNONYMS.get(f".{suffix}", f".{suffix}")] += count
    if len(branches) < 2:
        return
    for file in other_files:
        if name := next((part for part in file.parts[:-1] if part in branches), None):
            branches[name].other_suffixes[file.suffix.lower()] += 1

    reasons = _find_foreign_files(branches)
    reasons |= _find_foreign_depth({name: branch for name, branch in branches.items() if name not in reasons})
    if reasons:
        lines = [f"  {name}: {reason}" for name, reason in reasons.items()]
        raise AmbiguousDataError(
            "\n".join([f"{root} has directories that are unlike the others, and may not be labels:", *lines]),
            "exclude",
            {format_task_specs(reasons): "to skip them", "none": "if they are labels"},
        )


def _is_minority(names: Iterable[str], branches: Mapping[str, _Branch]) -> bool:
    """Return whether the other branches outnumber `names` in both images and leaf directories."""
    selected = set(names)
    other_sizes = [size for name in branches.keys() - selected for size in branches[name].leaf_sizes.values()]
    image_count = sum(branches[name].leaf_sizes.total() for name in selected)
    return len(other_sizes) > len(selected) and sum(other_sizes) > image_count


def _find_foreign_files(branches: Mapping[str, _Branch]) -> dict[str, str]:
    image_suffixes: Counter[str] = Counter()
    branch_counts: Counter[str] = Counter()
    for branch in branches.values():
        image_suffixes.update(branch.image_suffixes)
        branch_counts.update(branch.other_suffixes.keys())
    [(usual_suffix, _)] = image_suffixes.most_common(1)
    reasons = {}
    for name, branch in branches.items():
        image_count = branch.leaf_sizes.total()
        unusual = {
            suffix: count for suffix, count in branch.other_suffixes.items() if branch_counts[suffix] == 1
        }
        has_common_suffix = any(
            image_suffixes[suffix] > 3 * count for suffix, count in branch.image_suffixes.items()
        )
        if usual_suffix not in branch.image_suffixes and not (has_common_suffix and len(branches) > 10):
            reasons[name] = (
                f"{format_count(image_count, 'image')} of type {format_list(branch.image_suffixes)}, "
                f"where the others have {usual_suffix}"
            )
        elif sum(unusual.values()) >= max(_MIN_FOREIGN_FILE_FRACTION * image_count, 1) and unusual.keys() - {
            ".txt"
        }:
            reasons[name] = f"{format_count(image_count, 'image')} among {format_list(unusual)} files"
    return reasons if len(reasons) <= 3 and _is_minority(reasons, branches) else {}


def _find_foreign_depth(branches: Mapping[str, _Branch]) -> dict[str, str]:
    depth_counts = Counter(branch.depth for branch in branches.values())
    if len(depth_counts) != 2:
        return {}
    for name, branch in branches.items():
        if depth_counts[branch.depth] > 1 or not _is_minority([name], branches):
            continue
        [usual_depth] = depth_counts.keys() - {branch.depth}
        image_count = branch.leaf_sizes.total()
        other_sizes = sorted(
            size for other in branches.keys() - {name} for size in branches[other].leaf_sizes.values()
        )
        # A shallow branch of the usual size is a label without subclasses.
        if branch.depth > usual_depth or 2 * image_count < other_sizes[len(other_sizes) // 2]:
            return {
                name: f"{format_count(image_count, 'image')} at depth {branch.depth}, "
                f"where the others have depth {usual_depth}"
            }
    return {}
