"""Matching files that an augmentation tool named after one source image, however much it altered them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from mtl_core.data.duplicates.fingerprint_reader import FingerprintReader, iter_batch_slices
from mtl_core.data.duplicates.transforms import compute_invariant_descriptors
from mtl_core.inference.task import Indices

# Roboflow's x_jpg.rf.<hash>.jpg, and Augmentor's cats_original_x.jpg_<uuid>.jpg
_DERIVED_NAME_PATTERN = re.compile(r"(.+?)\.rf\.\w+\.|(.+_original_.+)_[0-9a-f]{8}-[0-9a-f-]{27}\.")
# Source names that recur with other labels, per name that recurs in another directory.
_MAX_REUSED_NAME_RATIO = 0.1

type RowLabels = tuple[str, ...]  # one for each task; "" where it is missing


def match_source_names(
    paths: Sequence[PurePath],
    labels: Sequence[RowLabels],
    fingerprints: FingerprintReader,
    fingerprint_indices: Indices,
) -> Indices:
    """Return (n, 2) pairs of fingerprint indices that connect the files with equal source name and labels.

    `labels` and `fingerprint_indices` have one entry for each of `paths`.
    """
    derived_files = sorted(
        (str(path), row, match[1] or match[2])
        for row, path in enumerate(paths)
        if (match := _DERIVED_NAME_PATTERN.match(path.name))
    )
    # For each (labels, source name), the first fingerprint in each directory.
    representatives: dict[tuple[RowLabels, str], dict[PurePath, int]] = defaultdict(dict)
    pairs = []
    for _, row, source_name in derived_files:
        index = fingerprint_indices[row]
        pairs.append((representatives[labels[row], source_name].setdefault(paths[row].parent, index), index))

    # A triplet is (anchor, positive from another directory, negative). The negative has the preceding source
    # name, and so almost always the same labels.
    groups = [list(representatives[key].values()) for key in sorted(representatives)]
    triplets = [
        (group[0], positive, groups[group_index - 1][0])
        for group_index, group in enumerate(groups)
        for positive in group[1:]
    ]
    reused_name_count = len(representatives) - len({source_name for _, source_name in representatives})
    # If every directory has its own 1.jpg, names match across directories only where the pixels confirm it.
    if triplets and (
        reused_name_count <= _MAX_REUSED_NAME_RATIO * len(triplets)
        or _is_confirmed_by_pixels(fingerprints, np.array(triplets))
    ):
        pairs += [(anchor, positive) for anchor, positive, _ in triplets]
    return np.array(pairs, np.intp).reshape(-1, 2)


def _is_confirmed_by_pixels(fingerprints: FingerprintReader, triplets: Indices) -> bool:
    """Return whether significantly more than half of the anchors are nearer to their positive."""
    is_positive_nearer = np.zeros(len(triplets), bool)
    for batch in iter_batch_slices(len(triplets)):
        anchors, positives, negatives = (
            compute_invariant_descriptors(fingerprints[indices]) for indices in triplets[batch].T
        )
        positive_distances = np.linalg.norm(anchors - positives, axis=1)
        is_positive_nearer[batch] = positive_distances < np.linalg.norm(anchors - negatives, axis=1)
    # Two standard errors above chance, but no more than true duplicates reach.
    return bool(is_positive_nearer.mean() >= np.clip(0.5 + len(triplets) ** -0.5, 0.7, 0.9))
