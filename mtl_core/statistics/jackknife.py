"""The delete-a-group jackknife (Kott, 2001), which gives the sampling variance of any metric."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from mtl_core.inference.task import Floats, Indices

_MAX_BLOCK_COUNT = 20


@dataclass(frozen=True)
class Jackknife:
    """Replicates of a sample, each of which omits one random block of groups."""

    replicates: list[Indices]  # the rows of each
    scale: float

    @classmethod
    def from_groups(cls, groups: Indices, max_row_count: int) -> Self:
        """Keep rows with equal `groups` together. A lone group is resampled by row.

        Past `max_row_count`, the replicates come from a subsample of the groups, and `scale` corrects that.
        """
        group_indices = np.unique(groups, return_inverse=True)[1]
        if not group_indices.any():
            group_indices = np.arange(len(groups))
        group_count = int(group_indices.max()) + 1
        block_count = min(group_count, _MAX_BLOCK_COUNT)
        sampled_count = int(np.clip(group_count * max_row_count // len(groups), block_count, group_count))
        positions = np.random.default_rng(0).permutation(group_count)[group_indices]
        rows = np.flatnonzero(positions < sampled_count)
        blocks = range(block_count if block_count > 1 else 0)
        return cls(
            [rows[positions[rows] % block_count != block] for block in blocks] or [rows],
            math.sqrt((block_count - 1) / block_count * len(rows) / len(groups)),
        )

    def compute_deviations(self, replicate_values: Floats) -> Floats:
        """Center and scale (replicates, ...) values, so that their sum of squares is the variance.

        The same holds for any linear combination of them.
        """
        return np.asarray(self.scale * (replicate_values - replicate_values.mean(axis=0)))
