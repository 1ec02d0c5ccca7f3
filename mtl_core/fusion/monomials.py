"""The candidate monomials of the base models, in blocks that each share one prior variance."""

from collections.abc import Iterable, Sequence
from itertools import combinations, combinations_with_replacement, pairwise, product
from typing import NamedTuple

import numpy as np

from mtl_core.fusion.encoder import LINEAR_FUNCTION_COUNT
from mtl_core.inference.table_encoder import ColumnEncoder, NumberEncoder
from mtl_core.inference.task import Floats, Indices

_IMAGE_BLOCK_BOUNDARIES = (0, 4, 12, 32, 64)  # in principal components
_INTERACTION_BLOCK_BOUNDARIES = (0, 8, 32)
_QUADRATIC_COMPONENTS = 8
_CUBIC_COMPONENTS = 4
_MAX_INTERACTING_CATEGORIES = 6  # of one column
_MAX_INTERACTING_VARIABLES = 16  # of all columns

type Block = Indices  # (monomials, 3) indices of variables


class CandidateBlocks(NamedTuple):
    """The blocks of each base model, in the order of `BASE_MODEL_NAMES`."""

    features: list[Block]
    table: list[Block]
    joint: list[Block]


def list_candidate_blocks(
    encoders: Iterable[ColumnEncoder], variables: Floats, targets: Floats
) -> CandidateBlocks:
    """List main effects and interactions. If columns are many, only those most correlated interact."""
    table: list[Block] = []
    interacting: list[tuple[float, range]] = []
    start, relevance = 1, _compute_squared_correlations(variables, targets)
    for encoder in encoders:
        indices, start = range(start, start + encoder.width), start + encoder.width
        if isinstance(encoder, NumberEncoder):
            parts = indices[:LINEAR_FUNCTION_COUNT], indices[LINEAR_FUNCTION_COUNT:-1], indices[-1:]
            table += [_build_block(product(part)) for part in parts]
            primary = indices[:1]
        else:
            table.append(_build_block(product(indices)))
            primary = indices[: 1 if encoder.width == 2 else _MAX_INTERACTING_CATEGORIES]
        interacting.append((-float(relevance[list(primary)].sum()), primary))
    ranked = [primary for _, primary in sorted(interacting, key=lambda pair: pair[0])]
    sizes = np.cumsum([len(primary) for primary in ranked])
    columns = ranked[: np.searchsorted(sizes, _MAX_INTERACTING_VARIABLES, side="right")]
    table += [_build_block(product(first, second)) for first, second in combinations(columns, 2)]

    components = range(start, variables.shape[1])
    features = [
        _build_block(product(components[low:high])) for low, high in pairwise(_IMAGE_BLOCK_BOUNDARIES)
    ]
    features.append(_build_block(combinations_with_replacement(components[:_QUADRATIC_COMPONENTS], 2)))

    pairs = list(combinations_with_replacement(components[:_CUBIC_COMPONENTS], 2))
    interactions = []
    for column in columns:
        for low, high in pairwise(_INTERACTION_BLOCK_BOUNDARIES):
            interactions.append(_build_block(product(column, components[low:high])))
        interactions.append(_build_block((index, *pair) for index, pair in product(column, pairs)))
    joint = [*table, *features, *interactions] if table and components else []
    return CandidateBlocks(
        *([block for block in blocks if len(block)] for blocks in (features, table, joint))
    )


def _build_block(monomials: Iterable[Sequence[int]]) -> Block:
    """Pad each monomial with variable 0, the constant."""
    return np.array([(*factors, 0, 0)[:3] for factors in monomials], np.int64).reshape(-1, 3)


def _compute_squared_correlations(variables: Floats, targets: Floats) -> Floats:
    centered = variables - variables.mean(axis=0)
    return np.asarray(((centered.T @ targets) ** 2).sum(axis=1) / ((centered**2).sum(axis=0) + 1e-12))
