import numpy as np
import pandas as pd
import pytest

from mtl_core.fusion.encoder import fit_column_encoder, fit_projection
from mtl_core.inference.table_encoder import InputError, parse_columns


def fit_encoder(input_type, cells):
    return fit_column_encoder(input_type, cells, np.arange(len(cells)))


def test_category_matches_in_any_dtype_and_case():
    encoder = fit_encoder("category", ["2134"] * 4 + ["North"] * 3 + [""] * 2 + ["once"])
    cells = [2134, 2134.0, "02134", " north", None, np.nan, pd.NA, "NA", "once", "unseen"]
    assert encoder.parse(cells).tolist() == [0, 0, 0, 1, 2, 2, 2, 2, -1, -1]
    assert not encoder.encode(encoder.parse(["unseen"])).any()


def test_category_of_one_item_is_not_stored():
    encoder = fit_column_encoder("category", ["a", "a", "b", "b"], np.array([0, 0, 1, 2]))
    assert encoder.categories == ("b",)


def test_number_is_clipped_to_the_training_range_and_may_be_missing():
    encoder = fit_encoder("number", [*map(str, range(1, 41)), ""])
    largest, beyond, missing = encoder.encode(encoder.parse([40, "1e9", None]))
    np.testing.assert_array_equal(largest, beyond)
    assert missing.tolist() == [0] * (encoder.width - 1) + [1]


@pytest.mark.parametrize("cell", ["tall", np.inf, [1, 2]])
def test_invalid_number_error_names_the_column(cell):
    with pytest.raises(InputError, match="'area'"):
        parse_columns({"area": fit_encoder("number", ["1", "2"])}, {"area": [cell]}, 1)


def test_projection_whitens_and_drops_constant_directions():
    embeddings = 5 + np.random.default_rng(0).normal(size=(200, 4)) * [3, 1, 0.5, 0]
    matrix, offset = fit_projection(embeddings)
    components = embeddings @ matrix + offset
    np.testing.assert_allclose(components.T @ components / 200, np.eye(3), atol=1e-3)
