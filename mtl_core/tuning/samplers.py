"""The Optuna sampler that proposes each trial."""

import math
import zlib
from typing import Any, override

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, QMCSampler, TPESampler
from optuna.trial import FrozenTrial

from mtl_core.extensions.errors import ExtensionError
from mtl_core.extensions.extension import Extension
from mtl_core.tuning.schedule import TrialGroup

_STARTUP_TRIAL_COUNT = 5  # TPE samples at random until it has this many results.


class SamplerFactory:
    """Creates a sampler for each trial, with its own seed, so that a resumed study draws the same values.

    A user's instance, or a class without a `seed` parameter, is shared by all trials instead.
    """

    def __init__(self, extension: Extension, study_seed: int) -> None:
        self._extension, self._study_seed = extension, study_seed
        self._shared: BaseSampler | None = None
        if extension.record.digest:
            sampler = extension.create()
            if not isinstance(sampler, BaseSampler):
                raise ExtensionError(
                    f"{extension} is {type(sampler).__name__}; expected an Optuna BaseSampler."
                )
            # A low-discrepancy sequence needs the same seed for all of its points, and stores its position.
            if isinstance(sampler, QMCSampler) and extension.accepts_argument("seed"):
                self._shared = extension.create(seed=extension.record.args.get("seed", study_seed))
            elif not extension.accepts_argument("seed"):
                self._shared = sampler

    def create_sampler(self, group: TrialGroup, number: int) -> BaseSampler:
        record = self._extension.record
        entropy = [self._study_seed, number, *filter(None, [record.args.get("seed")])]
        if record.path == "random" or group.role == "reference":  # One stratum is a uniform draw.
            return LatinHypercubeSampler(range(number, number + 1), self._study_seed)
        if self._shared:
            return self._shared
        seed = int(np.random.default_rng(entropy).integers(2**32))
        if record.digest:
            sampler: BaseSampler = self._extension.create(seed=seed)
            return sampler
        if group.role == "coverage":
            return LatinHypercubeSampler(group.numbers, self._study_seed)
        return TPESampler(
            n_startup_trials=_STARTUP_TRIAL_COUNT,
            multivariate=True,
            group=True,
            constant_liar=True,
            seed=seed,
        )


class LatinHypercubeSampler(BaseSampler):
    """Divides each parameter's range into as many strata as there are `numbers`, and gives each trial one."""

    def __init__(self, numbers: range, seed: int) -> None:
        self._numbers, self._seed = numbers, seed

    @override
    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    @override
    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    @override
    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        count = len(self._numbers)
        rng = np.random.default_rng([self._seed, self._numbers.start, zlib.crc32(param_name.encode())])
        quantiles = (rng.permutation(count) + rng.random(count)) / count
        return _compute_quantile(param_distribution, float(quantiles[self._numbers.index(trial.number)]))


def _compute_quantile(distribution: BaseDistribution, quantile: float) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[int(quantile * len(distribution.choices))]
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    is_integer = isinstance(distribution, IntDistribution)
    low, high = distribution.low, distribution.high + is_integer
    value = low * (high / low) ** quantile if distribution.log else low + (high - low) * quantile
    return min(math.floor(value) if is_integer else value, distribution.high)
