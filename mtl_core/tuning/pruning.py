"""Pruning at one rung, against the trials that are most alike.

Early scores favor high learning rates and late tail starts, whatever the final ones. So a trial is compared
only with those at its own start whose rates are nearest to its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from optuna.trial import FrozenTrial

from mtl_core.tuning.search_space import SearchSpace

_EPOCH_DIVISOR = 6  # The rung is at epoch ceil(epochs / this), just after the warm-up.
_NEIGHBOR_COUNT = 4  # About one trial in five is the best of its neighborhood.


@dataclass(frozen=True)
class NeighborPruner:
    """Prunes a trial if one of its neighbors was better at the rung.

    Optuna's own pruners count whichever trials have reported by then, which depends on timing.
    """

    rung: int | None  # the epoch; None if nothing is pruned

    @classmethod
    def from_search_space(cls, space: SearchSpace) -> Self:
        return cls(math.ceil(space.settings.config.epochs / _EPOCH_DIVISOR) if space.search.prune else None)

    def should_prune(self, trial: FrozenTrial, others: Sequence[FrozenTrial]) -> bool:
        """Decide for a trial that has reported at the rung. A tie keeps it."""
        assert self.rung is not None
        peers = [
            other
            for other in others
            if other.number != trial.number
            and self.rung in other.intermediate_values
            and other.params.get("tail_start") == trial.params.get("tail_start")
        ]
        peers.sort(key=lambda peer: abs(math.log(peer.params["lr"] / trial.params["lr"])))
        value = trial.intermediate_values[self.rung]
        return any(peer.intermediate_values[self.rung] > value for peer in peers[:_NEIGHBOR_COUNT])
