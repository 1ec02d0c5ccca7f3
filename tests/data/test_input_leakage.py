import numpy as np
import pytest

from mtl_core.data.input_leakage import is_target_determined


@pytest.mark.parametrize("row_count", [60, 2000])
@pytest.mark.parametrize(
    ("input_name", "target_name", "expected"),
    [
        ("log_price", "price", True),
        ("thousands", "price", True),
        ("price", "band", True),
        ("band_code", "band", True),
        ("sub_band", "band", True),
        ("is_filled_if_high", "is_high", True),
        ("area", "price", False),
        ("area", "band", False),
        ("band", "price", False),
        ("is_high", "band", False),
        ("zip", "band", False),
        ("zip", "price", False),
        ("area", "is_rare", False),
    ],
)
def test_only_a_column_that_determines_the_target_is_detected(row_count, input_name, target_name, expected):
    rng = np.random.default_rng(0)
    latent = rng.normal(size=row_count)
    price, band = 5e5 * np.exp(latent), np.digitize(latent, [-0.5, 0.5])
    numbers = {
        "price": price,
        "log_price": latent,
        "thousands": (price / 1000).round(),
        "band_code": 10 - 3 * band,
        "area": latent + 0.2 * rng.normal(size=row_count),
        "is_filled_if_high": np.where(band == 2, rng.random(row_count).astype(str), ""),
    }
    columns = numbers | {
        "band": band,
        "sub_band": 3 * band + rng.integers(3, size=row_count),
        "is_high": band == 2,
        "is_rare": latent == latent.max(),
        "zip": rng.integers(50, size=row_count),
    }
    pairs = list(zip(columns[input_name].astype(str), columns[target_name].astype(str), strict=True))
    actual = is_target_determined(
        pairs, is_input_number=input_name in numbers, is_target_number=target_name in numbers
    )
    assert actual == expected
