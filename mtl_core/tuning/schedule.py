"""The order of a study's trials: which are proposed together, and which results their proposals can use.

It follows from the settings alone. No proposal or pruning decision uses any other result, so a study's
outcome doesn't depend on timing.
"""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np

from mtl_core.models.depths import DEPTHS
from mtl_core.tuning.search_space import SearchSpace

_TRIALS_PER_ROUND = 16
_MIN_GROUP_COUNT, _MIN_GROUP_SIZE = 2, 4
_COVERAGE_FRACTION = 0.6  # of the trials after the reference trials, up to one round
_KEPT_START_COUNT = 2
_MAX_GRID_GROUP_SIZE = 10


@dataclass(frozen=True, kw_only=True)
class TrialGroup:
    """Trials that are proposed together, at one tail start. Those that can share a step form one batch."""

    numbers: range
    # A reference trial is enqueued, coverage trials spread over the space, and adaptive ones can be pruned.
    role: Literal["reference", "coverage", "adaptive"]
    known_count: int = 0  # The results of the trials below this number are known when it is proposed.
    start_rank: int = 0  # 0 for the tail start with the best known result, 1 for the next


def plan_groups(space: SearchSpace, worker_count: int) -> list[TrialGroup]:
    """Return the groups of all trials, in order, for up to `worker_count` batches at a time."""
    if space.search.is_grid:
        return _plan_grid_groups(space)
    trial_count = space.search.trial_count
    first = min(len(space.list_reference_trials()), trial_count)
    groups = [TrialGroup(numbers=range(number, number + 1), role="reference") for number in range(first)]
    if not DEPTHS[space.settings.config.trunk.depth].is_cached:
        # A trial on pixels is costly, so each learns from all but those that may still be running.
        lag = 2 * (worker_count - 1)
        return groups + [
            TrialGroup(numbers=range(number, number + 1), role="adaptive", known_count=max(number - lag, 0))
            for number in range(first, trial_count)
        ]
    group_count = max(worker_count, _MIN_GROUP_COUNT)
    round_size = max(_TRIALS_PER_ROUND, _MIN_GROUP_SIZE * group_count)
    coverage_end = first + min(math.ceil(_COVERAGE_FRACTION * (trial_count - first)), round_size)
    groups += _split_round(
        range(first, coverage_end), "coverage", first if space.tail_starts else 0, group_count
    )
    for start in range(coverage_end, trial_count, round_size):
        groups += _split_round(
            range(start, min(start + round_size, trial_count)), "adaptive", start, group_count
        )
    return groups


def _plan_grid_groups(space: SearchSpace) -> list[TrialGroup]:
    """Divide each block of the grid evenly. Trial 0 joins the first group, whose step it may share."""
    sizes = [
        len(part)
        for block in space.grid_blocks
        for part in np.array_split(range(len(block)), math.ceil(len(block) / _MAX_GRID_GROUP_SIZE))
    ]
    sizes[0] += 1
    return [
        TrialGroup(numbers=range(start, stop), role="reference")
        for start, stop in pairwise(accumulate(sizes, initial=0))
    ]


def _split_round(
    numbers: range, role: Literal["coverage", "adaptive"], known_count: int, group_count: int
) -> list[TrialGroup]:
    return [
        TrialGroup(
            numbers=range(part[0], part[-1] + 1),
            role=role,
            known_count=known_count,
            start_rank=index % _KEPT_START_COUNT,
        )
        for index, part in enumerate(np.array_split(numbers, group_count))
        if len(part)
    ]
